// Where things lie in the staging areas during an operation that moves rows.
#pragma once

#include "xla_ffi/protocol/batch.h"
#include "xla_ffi/protocol/manifest.h"
#include "xla_ffi/protocol/route.h"

namespace jax_ep {

// Everything here belongs to one token or one chunk of one home, and no two items share any of it,
// so no item waits for space. Only a guest's inbox is reused, as a ring. Entries and tokens count
// from the start of the whole input.
class RowStaging {
 public:
  JAX_EP_WORKER RowStaging(const Call& call, const Pass& pass)
      : call_(call), layout_(call.layout), pass_(pass) {}

  JAX_EP_WORKER Manifest manifest(int home) const {
    return {call_, pass_, area_of(call_, home) + layout_.manifest};
  }
  JAX_EP_WORKER float* weights(int home, int entry) const {
    return table(area_of(call_, home) + layout_.weights, entry);
  }
  JAX_EP_WORKER float* dots(int home, int entry) const {
    return table(area_of(call_, home) + layout_.dots, entry);
  }

  // The outbox or the inbox. Our own is followed by our parcels.
  JAX_EP_WORKER Rows box(int home) const {
    return {call_.group.size == 1 ? nullptr : area_of(call_, home) + layout_.box, call_.row_bytes};
  }
  JAX_EP_WORKER int box_row(int token, int slot = 0) const {
    return (token - pass_.tokens.begin) * layout_.box_rows_per_token + slot;
  }
  JAX_EP_WORKER int first_parcel_row(int chunk) const {
    return box_row(pass_.tokens.end) + chunk * pass_.chunk_tokens * layout_.parcel_rows_per_token;
  }
  JAX_EP_WORKER int parcel_row(int chunk, Mark mark) const {
    return first_parcel_row(chunk) + mark.parcel + mark.slot;
  }

  // The other end of a far home's parcels, with room for all of its tokens. It is on `rank`.
  JAX_EP_WORKER int64_t landing_offset(int rank, int home, int chunk) const {
    const int index = Route(call_).landing_index(rank, home);
    const int64_t row = int64_t{index} * pass_.tokens.size() + chunk * pass_.chunk_tokens;
    return layout_.landings + row * call_.row_bytes;
  }
  JAX_EP_WORKER Rows landing(int home, int chunk) const {
    const Group& group = call_.group;
    const int rank = Route(call_).landing_rank(home);
    return {group.staging(rank) + landing_offset(rank, home, chunk), call_.row_bytes};
  }

  // The dot products that a gateway has sent home.
  JAX_EP_WORKER float* returned_dots(int domain, int entry) const {
    return table(call_.group.staging(call_.group.rank) + layout_.returned_dots_of(domain), entry);
  }

 private:
  JAX_EP_WORKER float* table(char* start, int entry) const {
    return reinterpret_cast<float*>(start) + (entry - pass_.tokens.begin * call_.top_k);
  }

  const Call& call_;
  const StagingLayout& layout_;
  const Pass& pass_;
};

}  // namespace jax_ep
