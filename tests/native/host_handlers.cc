// Lets XLA on CPU call the real FFI handlers, with a host rig where they expect GPUs. Each CPU
// device is one of the rig's processes, and its stream is that process's launcher.
// tests/host_kernels.py loads this.
#include <sys/mman.h>

#include <array>
#include <utility>

#include "tests/native/host_network.h"
#include "tests/native/rig.h"
#include "xla_ffi/handlers/handlers.h"
#include "xla_ffi/protocol/report.h"
#include "xla_ffi/runtime/peer_access.h"
#include "xla_ffi/runtime/recovery.h"
#include "xla_ffi/runtime/workspace.h"

namespace jax_ep {
namespace {

// Until `host_connect`, it serves only as the streams of the eight devices.
std::unique_ptr<testing::Rig> rig = testing::make_rig(8, staging_offset(8));
thread_local int calling_process;

XLA_FFI_Error* get_stream(XLA_FFI_Stream_Get_Args* args) {
  args->stream = &rig->launcher(calling_process, /*spans_domains=*/true);
  return nullptr;
}

template <int kIndex>
XLA_FFI_Error* execute(XLA_FFI_CallFrame* frame) {
  static XLA_FFI_Handler* const handler = ffi_targets().at(kIndex).execute;
  if (frame->ctx == nullptr) return handler(frame);  // XLA is only asking for its metadata.
  XLA_FFI_DeviceOrdinal_Get_Args device{};
  device.struct_size = XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE;
  device.ctx = frame->ctx;
  if (XLA_FFI_Error* error = frame->api->XLA_FFI_DeviceOrdinal_Get(&device)) return error;
  calling_process = device.device_ordinal % 8;  // Those of later processes are far apart.

  XLA_FFI_Api api = *frame->api;
  api.XLA_FFI_Stream_Get = get_stream;
  XLA_FFI_CallFrame with_stream = *frame;
  with_stream.api = &api;
  return handler(&with_stream);
}

template <size_t... kIndices>
constexpr auto list_handlers(std::index_sequence<kIndices...>) {
  return std::array<XLA_FFI_Handler*, sizeof...(kIndices)>{execute<kIndices>...};
}

template <class Numbers>
std::string as_json(const Numbers& numbers) {
  std::string text;
  for (const auto& number : numbers) text += (text.empty() ? "" : ",") + std::to_string(number);
  return "[" + text + "]";
}

// Valid until this thread's next call.
const char* keep(std::string text) {
  thread_local std::string kept;
  return (kept = std::move(text)).c_str();
}

// Stands in for NVSHMEM. The rig owns the endpoints, and outlasts it to serve as the streams.
class RigTransport : public Transport {
 public:
  RigTransport() : Transport({}) {}

  const Endpoint& endpoint(int device) const override { return rig->endpoint(device); }

  std::string failure() const override {
    std::string reports;
    for (size_t process = 0; is_open_ && process < endpoint(0).workspaces.size(); ++process) {
      reports += read_report(*endpoint(process).report);
    }
    return reports;
  }

  void close(const std::vector<Member>&, bool) override { is_open_ = false; }

 private:
  bool is_open_ = true;
};

// For a real process with one device. Its memory and its network last until it exits.
class SharedFile : public Recovery {
 public:
  using Recovery::Recovery;

  void close(const std::vector<Member>&, bool) override { forget_failure(); }
};

}  // namespace

// The file holds all processes' workspaces, one after another.
extern "C" void host_connect_file(int file, int process, int num_processes, int64_t region_bytes,
                                  int num_regions) {
  const int64_t num_bytes = region_bytes * num_regions;
  void* all = mmap(nullptr, num_processes * num_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  std::vector<char*> workspaces;
  for (int i = 0; i < num_processes; ++i) {
    workspaces.push_back(static_cast<char*>(all) + i * num_bytes);
  }
  std::vector<Member> regions = open_regions(0, process, workspaces, region_bytes, num_regions);
  for (Member& region : regions) {
    region.endpoint.network_context = new testing::HostNic(region.endpoint.workspaces, process);
  }
  session::open([&] { return std::make_unique<SharedFile>(regions); });
}

// No program may be running.
extern "C" void host_connect(int num_processes, int64_t num_workspace_bytes) {
  session::open([&] {
    rig = testing::make_rig(num_processes, num_workspace_bytes);
    return std::make_unique<RigTransport>();
  });
}

extern "C" XLA_FFI_Handler* host_handler(const char* name) {
  // Five operations, each in two variants.
  constexpr auto handlers = list_handlers(std::make_index_sequence<10>());
  for (size_t index = 0; index < std::size(handlers); ++index) {
    if (ffi_targets().at(index).name == name) return handlers[index];
  }
  return nullptr;
}

// Returns the length of the list.
extern "C" int host_stats(int process, uint64_t* list) {
  const Endpoint& endpoint = rig->endpoint(process);
  const std::vector<uint64_t> stats = list_stats(*endpoint.state, endpoint.workspaces.size());
  return std::copy(stats.begin(), stats.end(), list) - list;
}

// The extension's functions follow. A list is returned as a line of JSON for each item.

extern "C" const char* host_failure() { return keep(session::failure()); }

extern "C" const char* host_survey_gpus(const int* ordinals, int count) {
  std::string lines;
  for (const auto& reachable : peer_access::survey({ordinals, ordinals + count})) {
    lines += as_json(reachable) + "\n";
  }
  return keep(lines);
}

extern "C" const char* host_connect_gpus(const int* ordinals, int count,
                                         int64_t num_workspace_bytes, uint64_t listen_ns) {
  std::vector<peer_access::Gpu> gpus;
  for (int index = 0; index < count; ++index) gpus.push_back({ordinals[index], ordinals[index]});
  std::string lines;
  for (const peer_access::Status& status :
       peer_access::connect(gpus, num_workspace_bytes, listen_ns)) {
    lines += "[\"" + status.obstacle + "\"," + std::to_string(status.num_sms) + "," +
             as_json(status.heard) + "]\n";
  }
  return keep(lines);
}

extern "C" const char* host_read_stats() {
  std::string lines;
  for (uint64_t total : session::read_stats()) lines += std::to_string(total) + "\n";
  return keep(lines);
}

extern "C" const char* host_recovery_status() {
  const Recovery::Status status = session::recovery().status();
  return keep(as_json(status.group) + "\n\"" + status.failure + "\"\n" +
              std::to_string(status.is_loss) + "\n" + as_json(status.blamed) + "\n" +
              as_json(status.overdue));
}

extern "C" int host_pause() { return session::recovery().pause(); }

extern "C" void host_resume(const int* lost, int count, int64_t first_program) {
  session::recovery().resume({lost, lost + count}, first_program);
}

extern "C" void host_give_up(const char* failure) { session::recovery().give_up(failure); }

extern "C" const char* host_lost_processes() {
  return keep(as_json(session::recovery().lost_processes()));
}

extern "C" void host_disconnect(bool all_are_well) { session::close(all_are_well); }

}  // namespace jax_ep
