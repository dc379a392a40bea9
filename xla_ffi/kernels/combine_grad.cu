#include "xla_ffi/kernels/launch_arithmetic.cuh"

namespace jax_ep {
namespace {

template <class Mover>
using CombineGradient = Dispatcher<Mover, Direction::kGradient>;

}  // namespace

void StreamLauncher::combine_grad(const DispatchArgs& args, int num_sms) {
  const Payload& payload = args.payloads[0];
  launch_arithmetic<CombineGradient>(args, args.wire.type, payload.num_bytes,
                                     {payload.tokens.base, payload.rows.base, args.saved_rows},
                                     num_sms, stream_);
}

}  // namespace jax_ep
