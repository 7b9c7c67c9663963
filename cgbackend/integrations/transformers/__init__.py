"""`enable(model)`: replayed graphs for a transformers model's own `generate()`.

A prompt runs on the ordinary, growing cache, so its attention reads no empty slots. The keys then move to a static
cache over memory that outlives the call, which lets one FULL graph serve every later call of that shape. Only the
model's forward sees the static cache. All other code keeps its ordinary cache, and gets the keys back when it looks.

| File | Job |
|---|---|
| `enabling` | `enable` and `disable` |
| `hooks` | sends each forward call to the ordinary or the static cache |
| `rehearsal` | `warm_up` |
| `loop` | a decode loop for greedy and sampled calls that run no user code |
| `steps` | the code that is traced around the model's forward |
| `exchange` | moves one cache into static memory and back |
| `layers` | what that takes for each kind of cache layer |
| `memory` | the memory that is kept between calls |
| `suitability` | whether a step may use the static cache |
| `user_code` | whether user code can run between the steps of a call |
"""

from cgbackend.integrations.transformers.enabling import disable, enable
from cgbackend.integrations.transformers.rehearsal import warm_up

__all__ = ["disable", "enable", "warm_up"]
