"""`enable(model)`: replayed graphs for a transformers model's `generate()`, and for the caller's own decode loop.

A prompt runs on the ordinary, growing cache, so its attention reads no empty slots. The keys then move to a static
cache over memory that outlives the call, which lets one FULL graph serve every later call of that shape. Only
code that is known to suit it sees the static cache. All other code keeps the ordinary one, and gets the keys back when
it looks.

| File | Job |
|---|---|
| `enabling` | `enable` and `disable` |
| `rehearsal` | `warm_up` |
| `generation` | one call, from top to bottom |
| `own_loop` | direct calls, from a loop that the caller has written |
| `decode_loop` | a loop for greedy and sampled calls that run no user code |
| `choosing` | that loop's choice of a token, as one op |
| `joined` | that op, joined to the step's graph |
| `user_code` | whether user code can run between the steps of a call |
| `enabled` | what a model keeps between calls |
| `static_cache/` | the steps on the static cache |
| `batching/` | `generate_batch` and its manager |
| `serving/` | `cgbackend serve` |
"""

from cgbackend import releases

with releases.requiring("transformers"):
    from cgbackend.integrations.transformers.enabling import disable, enable
    from cgbackend.integrations.transformers.rehearsal import warm_up

__all__ = ["disable", "enable", "warm_up"]
