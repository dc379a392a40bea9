// The Python extension. jax_ep/runtime/native.py is its only importer.
#include <nanobind/nanobind.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "xla_ffi/handlers/handlers.h"
#include "xla_ffi/kernels/stream_launcher.h"
#include "xla_ffi/runtime/ah_hook.h"
#include "xla_ffi/runtime/driver.h"
#include "xla_ffi/runtime/network_library.h"
#include "xla_ffi/runtime/nvshmem.h"
#include "xla_ffi/runtime/peer_access.h"
#include "xla_ffi/runtime/qp_hook.h"
#include "xla_ffi/runtime/recovery.h"
#include "xla_ffi/runtime/session.h"
#include "xla_ffi/runtime/workspace.h"

namespace nb = nanobind;

namespace jax_ep {
namespace {

void use_device(int ordinal) { check_cuda(cudaSetDevice(ordinal), "selecting the GPU"); }

// For a step that may block.
template <class Step>
auto on_device(int ordinal, Step step) {
  const nb::gil_scoped_release release;
  use_device(ordinal);
  return step();
}

nb::bytes as_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }
std::string as_string(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

nb::dict describe_targets() {
  nb::dict targets;
  std::vector<FfiTarget> all = ffi_targets();
  for (const FfiTarget& target : matmul_targets()) all.push_back(target);
  for (const FfiTarget& target : all) {
    nb::dict stages;
    stages["execute"] = nb::capsule(reinterpret_cast<void*>(target.execute));
    if (target.initialize) {
      stages["initialize"] = nb::capsule(reinterpret_cast<void*>(target.initialize));
    }
    targets[target.name.c_str()] = stages;
  }
  return targets;
}

// The GPU's UUID, its PCI address and its number of SMs.
std::tuple<nb::bytes, std::string, int> describe_device(int ordinal) {
  use_device(ordinal);
  cudaDeviceProp properties;
  check_cuda(cudaGetDeviceProperties(&properties, ordinal), "describing the GPU");
  char address[32];
  check_cuda(cudaDeviceGetPCIBusId(address, sizeof address, ordinal), "describing the GPU");
  return {nb::bytes(properties.uuid.bytes, sizeof properties.uuid.bytes), address,
          current_device_info().num_sms};
}

size_t free_bytes(int ordinal) {
  size_t num_free, num_total;
  check_cuda(on_device(ordinal, [&] { return cudaMemGetInfo(&num_free, &num_total); }),
             "asking how much GPU memory is free");
  return num_free;
}

nb::bytes export_fabric_memory(int ordinal) {
  return as_bytes(on_device(ordinal, [&] { return driver::export_fabric_memory(ordinal); }));
}

void import_fabric_memory(int ordinal, const nb::bytes& bytes) {
  on_device(ordinal, [handle = as_string(bytes)] { driver::import_fabric_memory(handle); });
}

void release_fabric_memory(int ordinal) { on_device(ordinal, driver::release_fabric_memory); }

void start_nvshmem(int ordinal, const nb::bytes& unique_id, int pe, int num_pes) {
  on_device(ordinal, [&, id = as_string(unique_id)] { nvshmem::start(id, pe, num_pes); });
}

void attach_network(int ordinal) {
  static bool is_attached = false;  // NVSHMEM is never stopped, so this outlasts a workspace.
  on_device(ordinal, [] {
    if (is_attached) return;
    nvshmem::attach(network_library::module());
    network_library::prepare();
    is_attached = true;
  });
}

std::vector<int> handshake(int ordinal, const std::vector<int>& processes, bool by_network,
                           uint64_t word, uint64_t listen_ns) {
  return on_device(ordinal, [&] {
    const std::unique_ptr<Launcher> launcher =
        by_network ? network_library::launcher(nullptr) : std::make_unique<StreamLauncher>(nullptr);
    return shake_hands(session::transport().endpoint(ordinal), *launcher, processes,
                       by_network ? Contact::kNetwork : Contact::kMapping, word, listen_ns);
  });
}

// For each launch: its chunks, the slices and bytes of tables that it forwards, and the bytes that
// come back.
std::vector<std::tuple<int, int, int64_t, int64_t>> describe_passes(const Shape& shape, int num_sms,
                                                                    int num_processes,
                                                                    int64_t num_workspace_bytes) {
  std::vector<std::tuple<int, int, int64_t, int64_t>> passes;
  if (shape.operation == Operation::kPlan) {
    const StagingLayout layout = lay_out(shape, shape.num_tokens);
    return {{0, layout.num_slices, layout.num_forwarded_bytes, 0}};
  }
  for (const Pass& pass : choose_passes(shape, {num_sms}, num_processes, num_workspace_bytes)) {
    const StagingLayout layout = lay_out(shape, pass.tokens.size());
    passes.emplace_back(pass.num_chunks(), layout.num_slices, layout.num_forwarded_bytes,
                        layout.num_dots_bytes);
  }
  return passes;
}

// For each GPU, the fields of its `peer_access::Status`.
std::vector<std::tuple<std::string, int, std::vector<int>>> connect_gpus(
    const std::vector<int>& ordinals, int64_t num_workspace_bytes, uint64_t listen_ns) {
  std::vector<peer_access::Gpu> gpus;
  for (int ordinal : ordinals) gpus.push_back({ordinal, ordinal});
  std::vector<std::tuple<std::string, int, std::vector<int>>> statuses;
  for (const peer_access::Status& status :
       peer_access::connect(gpus, num_workspace_bytes, listen_ns)) {
    statuses.emplace_back(status.obstacle, status.num_sms, status.heard);
  }
  return statuses;
}

void install_qp_hook(const std::string& plugin_path, const std::vector<uint16_t>& udp_source_ports,
                     int num_lag_ports, int qps_per_peer) {
  qp_hook::install(plugin_path, {udp_source_ports, num_lag_ports, qps_per_peer});
}

nb::dict count_hooked_qps() {
  const qp_hook::Counts counts = qp_hook::counts();
  nb::dict named;
  named["ready"] = counts.ready;
  named["rewritten"] = counts.rewritten;
  named["rewrites_refused"] = counts.rewrites_refused;
  named["pinned"] = counts.pinned;
  named["pins_refused"] = counts.pins_refused;
  return named;
}

}  // namespace
}  // namespace jax_ep

NB_MODULE(_jax_ep_native, module) {
  using namespace jax_ep;
  module.attr("__version__") = JAX_EP_VERSION;
  module.attr("cuda_version") = CUDART_VERSION;
#ifdef JAX_EP_ARCHITECTURES  // In CMake's notation, with spaces between them.
  module.attr("architectures") = JAX_EP_ARCHITECTURES;
#endif
  module.def("ffi_targets", describe_targets);

  nb::enum_<Operation>(module, "Operation")
      .value("plan", Operation::kPlan)
      .value("dispatch", Operation::kDispatch)
      .value("low_latency_dispatch", Operation::kLowLatencyDispatch)
      .value("combine", Operation::kCombine)
      .value("combine_grad", Operation::kCombineGrad);
  nb::class_<Spread>(module, "Spread").def(nb::init<int, int, int>());
  nb::class_<Shape>(module, "Shape")
      .def(nb::init<Operation, int, int, int, int, int64_t>())
      .def_rw("spread", &Shape::spread)
      .def_rw("is_direct", &Shape::is_direct)
      .def_rw("has_weights", &Shape::has_weights)
      .def_rw("has_dots", &Shape::has_dots)
      .def("describe_passes", describe_passes)
      .def("one_pass_workspace_bytes", one_pass_workspace_bytes)
      .def("check_limits", check_limits)
      .def("check_workspace", check_workspace)
      .def("scratch_bytes", scratch_bytes);
  module.def("make_shape", make_shape);
  module.def("wire_sizes", [](int encoding, const std::vector<int64_t>& sizes, int element_bytes) {
    return wire_sizes(static_cast<Encoding>(encoding), sizes, element_bytes);
  });
  module.def("outbox_row_bytes", outbox_row_bytes);
  module.def("header_bytes", [](int num_processes) { return staging_offset(num_processes); });

  module.def("describe_device", describe_device);
  module.def("free_bytes", free_bytes);
  module.def("supports_dma_buf", driver::supports_dma_buf);
  module.def("export_fabric_memory", export_fabric_memory);
  module.def("import_fabric_memory", import_fabric_memory);
  module.def("release_fabric_memory", release_fabric_memory);
  module.def("load_nvshmem", nvshmem::load);
  module.def("built_nvshmem_version", nvshmem::built_version);
  module.def("load_network_library", network_library::load);
  module.def("nvshmem_path", nvshmem::path);
  module.def("install_ah_hook", ah_hook::install);
  module.def("install_qp_hook", install_qp_hook);
  module.def("count_hooked_qps", count_hooked_qps);
  module.def("unique_id", [] { return as_bytes(nvshmem::unique_id()); });
  module.def("start_nvshmem", start_nvshmem);
  module.def("attach_network", attach_network);
  module.def("handshake", handshake);

  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
  module.def("connect", nvshmem::connect, WithoutGil());
  module.def("survey_gpus", peer_access::survey, WithoutGil());
  module.def("connect_gpus", connect_gpus, WithoutGil());
  module.def("read_stats", session::read_stats, WithoutGil());
  module.def("disconnect", session::close, WithoutGil());
  module.def("failure", session::failure);

  module.def("recovery_status", [] {
    const Recovery::Status status = session::recovery().status();
    return std::tuple(status.group, status.failure, status.is_loss, status.blamed, status.overdue);
  });
  module.def("pause", [] { return session::recovery().pause(); });
  module.def("resume", [](const std::set<int>& lost, int64_t first_program) {
    session::recovery().resume(lost, first_program);
  });
  module.def("give_up", [](const std::string& failure) { session::recovery().give_up(failure); });
  module.def("lost_processes", [] { return session::recovery().lost_processes(); }, WithoutGil());
}
