"""transformers' continuous batching, with its steps run through a Runner.

The scheduler, the allocation of blocks, prefix sharing and cancellation stay transformers'. Only the step is ours: it
reads and writes their cache through our paged kernels, and so needs none of their masks or lists of indices.

| File | Job |
|---|---|
| `entries` | what stands in for `generate_batch` and `init_continuous_batching` |
| `settings` | what our step cannot serve, and how many blocks the cache gets |
| `manager` | transformers' manager and batch processor, with our step |
| `keeping` | what a model keeps between its managers |
| `stepper` | the Runner, and the cache that it last used |
| `model` | the user's model on that cache |
| `drawing` | the draw of a token for each row, as one op |
"""
