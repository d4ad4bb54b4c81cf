// Families that have no operations yet. A definition elsewhere takes precedence.
#include "ops/op.h"

namespace rt::ops {

[[gnu::weak]] OpList volume_ops() { return {}; }
[[gnu::weak]] OpList resampling_ops() { return {}; }
[[gnu::weak]] OpList padding_ops() { return {}; }
[[gnu::weak]] OpList gradient_ops() { return {}; }
[[gnu::weak]] OpList loss_ops() { return {}; }
[[gnu::weak]] OpList attention_gradient_ops() { return {}; }
[[gnu::weak]] OpList image_gradient_ops() { return {}; }
[[gnu::weak]] OpList batch_norm_ops() { return {}; }
[[gnu::weak]] OpList optimizer_ops() { return {}; }

}  // namespace rt::ops
