"""Decode steps on a cache of fixed size, which only code that is known to suit it ever sees.

| File | Job |
|---|---|
| `decoder` | one call's steps on the static cache |
| `suitability` | whether a step may use it, and the trial |
| `inspection` | what a trace shows of the code's dealings with it |
| `empty_slots` | the proof that no result depends on the empty slots |
| `traced_code` | the code that is traced around the model's forward |
| `stand_ins` | what replaces attention, experts and the Hub's functions in that code |
| `exchange` | moves one cache into static memory and back |
| `layers` | what that takes for each kind of cache layer |
| `memory` | the memory that is kept between calls |
| `loans` | which cache has which memory, in loops that the caller runs |
"""
