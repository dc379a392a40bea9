// A libmlx5.so.1 that NVSHMEM's real plugins load against. It records the commands that it is sent.
#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <mutex>
#include <vector>

namespace {

std::mutex mutex;
std::vector<std::vector<uint8_t>> commands;
int refused_opcode = 0, refused_port = 0;

}  // namespace

extern "C" {

int mlx5dv_devx_obj_modify(void*, const void* in, size_t in_bytes, void* out, size_t out_bytes) {
  const std::lock_guard lock(mutex);
  const auto* bytes = static_cast<const uint8_t*>(in);
  commands.emplace_back(bytes, bytes + in_bytes);
  const auto field = [&](size_t at) {
    return at + 2 <= in_bytes ? bytes[at] << 8 | bytes[at + 1] : 0;
  };
  const bool refuses =
      field(0) == refused_opcode && (refused_port == 0 || field(82) == refused_port);
  std::fill_n(static_cast<uint8_t*>(out), out_bytes, refuses ? 0xee : 0);
  return refuses ? EREMOTEIO : 0;
}

// It stands in for libibverbs here. The kernel refuses a rate that the port does not know.
void* ibv_create_ah(void* protection_domain, const uint8_t* attributes) {
  return attributes[28] == 0 ? protection_domain : nullptr;
}

// With a `port` of 0, whatever the command's UDP source port.
void mock_refuse(int opcode, int port) { refused_opcode = opcode, refused_port = port; }

// Returns the command's size, or -1 past the last.
int mock_command(size_t index, uint8_t* into) {
  if (index >= commands.size()) return -1;
  std::copy(commands[index].begin(), commands[index].end(), into);
  return commands[index].size();
}

#define UNSUPPORTED(name) \
  int name() { return EOPNOTSUPP; }
UNSUPPORTED(mlx5dv_init_obj)
UNSUPPORTED(mlx5dv_create_qp)
UNSUPPORTED(mlx5dv_devx_alloc_uar)
UNSUPPORTED(mlx5dv_devx_free_uar)
UNSUPPORTED(mlx5dv_devx_general_cmd)
UNSUPPORTED(mlx5dv_devx_obj_create)
UNSUPPORTED(mlx5dv_devx_obj_destroy)
UNSUPPORTED(mlx5dv_devx_query_eqn)
UNSUPPORTED(mlx5dv_devx_umem_dereg)
UNSUPPORTED(mlx5dv_devx_umem_reg)
UNSUPPORTED(mlx5dv_devx_umem_reg_ex)
}
