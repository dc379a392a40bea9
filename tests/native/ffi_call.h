// Calls an FFI handler as XLA would, without XLA.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "xla_ffi/handlers/handlers.h"

namespace jax_ep::testing {

struct FfiBuffer {
  void* data;
  XLA_FFI_DataType type;
  std::vector<int64_t> dimensions;
};

class FfiCall {
 public:
  FfiCall(void* stream, int device) : stream_(stream), device_(device) {}

  void set(const std::string& name, int64_t value) {
    set_scalar(name, XLA_FFI_DataType_S64, value);
  }
  void set_flag(const std::string& name, bool value) {
    set_scalar(name, XLA_FFI_DataType_PRED, value);
  }

  template <class T>
  void set_scalar(const std::string& name, XLA_FFI_DataType type, T value) {
    Attribute& attribute = attributes_[name];
    attribute.type = XLA_FFI_AttrType_SCALAR;
    attribute.scalar = {type, new (attribute.storage) T(value)};
  }

  void set_array(const std::string& name, const std::vector<int32_t>& values) {
    Attribute& attribute = attributes_[name];
    attribute.type = XLA_FFI_AttrType_ARRAY;
    attribute.numbers = values;
    attribute.array = {XLA_FFI_DataType_S32, values.size(), attribute.numbers.data()};
  }

  // Runs both stages. Throws std::runtime_error with the message of the handler's error.
  void run(const std::string& name, std::vector<FfiBuffer> arguments,
           std::vector<FfiBuffer> results) {
    std::list<XLA_FFI_Buffer> storage;
    std::vector<void*> inputs = describe(arguments, storage), outputs = describe(results, storage);
    std::vector<XLA_FFI_ArgType> input_types(inputs.size(), XLA_FFI_ArgType_BUFFER);
    std::vector<XLA_FFI_RetType> output_types(outputs.size(), XLA_FFI_RetType_BUFFER);
    std::vector<XLA_FFI_AttrType> types;
    std::vector<XLA_FFI_ByteSpan*> names;
    std::vector<void*> values;
    for (auto& [key, attribute] : attributes_) {  // XLA sorts them too.
      attribute.name = {key.data(), key.size()};
      types.push_back(attribute.type);
      names.push_back(&attribute.name);
      const bool is_array = attribute.type == XLA_FFI_AttrType_ARRAY;
      values.push_back(is_array ? static_cast<void*>(&attribute.array) : &attribute.scalar);
    }
    const XLA_FFI_Api api = make_api();
    XLA_FFI_CallFrame frame{};
    frame.struct_size = XLA_FFI_CallFrame_STRUCT_SIZE;
    frame.api = &api;
    frame.ctx = reinterpret_cast<XLA_FFI_ExecutionContext*>(this);
    frame.args = {XLA_FFI_Args_STRUCT_SIZE, nullptr, int64_t(inputs.size()), input_types.data(),
                  inputs.data()};
    frame.rets = {XLA_FFI_Rets_STRUCT_SIZE, nullptr, int64_t(outputs.size()), output_types.data(),
                  outputs.data()};
    frame.attrs = {XLA_FFI_Attrs_STRUCT_SIZE,
                   nullptr,
                   int64_t(values.size()),
                   types.data(),
                   names.data(),
                   values.data()};
    const FfiTarget target = find(name);
    run_stage(target.initialize, XLA_FFI_ExecutionStage_INITIALIZE, frame);
    run_stage(target.execute, XLA_FFI_ExecutionStage_EXECUTE, frame);
  }

  // Whether a command buffer may capture it, which XLA asks of the handler.
  static bool is_capturable(const std::string& name) {
    XLA_FFI_Metadata metadata{};
    metadata.struct_size = XLA_FFI_Metadata_STRUCT_SIZE;
    XLA_FFI_Metadata_Extension extension{
        {XLA_FFI_Metadata_Extension_STRUCT_SIZE, XLA_FFI_Extension_Metadata, nullptr}, &metadata};
    const XLA_FFI_Api api = make_api();
    XLA_FFI_CallFrame frame{};
    frame.struct_size = XLA_FFI_CallFrame_STRUCT_SIZE;
    frame.extension_start = &extension.extension_base;
    frame.api = &api;
    run_stage(find(name).execute, XLA_FFI_ExecutionStage_EXECUTE, frame);
    return metadata.traits & XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE;
  }

 private:
  struct Attribute {
    XLA_FFI_AttrType type;
    XLA_FFI_ByteSpan name;
    alignas(int64_t) char storage[sizeof(int64_t)];
    std::vector<int32_t> numbers;
    XLA_FFI_Scalar scalar;
    XLA_FFI_Array array;
  };

  static FfiTarget find(const std::string& name) {
    for (const FfiTarget& target : ffi_targets()) {
      if (target.name == name) return target;
    }
    throw std::logic_error("there is no handler " + name);
  }

  static std::vector<void*> describe(std::vector<FfiBuffer>& buffers,
                                     std::list<XLA_FFI_Buffer>& storage) {
    std::vector<void*> pointers;
    for (FfiBuffer& buffer : buffers) {
      storage.push_back({XLA_FFI_Buffer_STRUCT_SIZE, nullptr, buffer.type, buffer.data,
                         int64_t(buffer.dimensions.size()), buffer.dimensions.data()});
      pointers.push_back(&storage.back());
    }
    return pointers;
  }

  // An error is a string, and the context is this call.
  static XLA_FFI_Api make_api() {
    XLA_FFI_Api api{};
    api.struct_size = XLA_FFI_Api_STRUCT_SIZE;
    api.XLA_FFI_Error_Create = [](XLA_FFI_Error_Create_Args* args) {
      return reinterpret_cast<XLA_FFI_Error*>(new std::string(args->message));
    };
    api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
      args->stream = reinterpret_cast<FfiCall*>(args->ctx)->stream_;
      return nullptr;
    };
    api.XLA_FFI_DeviceOrdinal_Get = [](XLA_FFI_DeviceOrdinal_Get_Args* args) -> XLA_FFI_Error* {
      args->device_ordinal = reinterpret_cast<FfiCall*>(args->ctx)->device_;
      return nullptr;
    };
    api.XLA_FFI_RunId_Get = [](XLA_FFI_RunId_Get_Args* args) -> XLA_FFI_Error* {
      args->run_id = 0;
      return nullptr;
    };
    return api;
  }

  static void run_stage(XLA_FFI_Handler* handler, XLA_FFI_ExecutionStage stage,
                        XLA_FFI_CallFrame& frame) {
    frame.stage = stage;
    const std::unique_ptr<std::string> error(reinterpret_cast<std::string*>(handler(&frame)));
    if (error) throw std::runtime_error(*error);
  }

  void* stream_;
  int device_;
  std::map<std::string, Attribute> attributes_;
};

}  // namespace jax_ep::testing
