"""`cgbackend serve`: `transformers serve`, with the model enabled and warmed up.

That server answers HTTP in one process and runs the model in another. Its own continuous batching gives every request
the model's default settings but for three. Here a request in the batch gets the tokens that `generate()` would give it.

| File | Job |
|---|---|
| `command` | the command, and our part in the process that answers HTTP |
| `engine` | the model's process: the warm-up, and which requests join the batch |
| `choices` | the next token of each request, by its own settings |
"""
