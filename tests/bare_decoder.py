"""A checkpoint's decoder with no engine around it."""

import torch

from truetile.checkpoints.locate import open_checkpoint
from truetile.models.config import describe
from truetile.models.decoder import Batch, Decoder
from truetile.models.weights import as_stored, load_weights

PAGE = 16


def load_decoder(model, dtype=torch.float32, device="cpu", predicting=False):
    checkpoint, device = open_checkpoint(model), torch.device(device)
    tensors = checkpoint.tensors()
    config = as_stored(describe(checkpoint.config()), tensors)
    config = config.with_predictor() if predicting else config
    return Decoder(config, load_weights(config, dtype, device, tensors), config.rope.table(512, device))


class Session:
    """One sequence's caches, which start full of NaN. Each call goes on from where the last ended."""

    def __init__(self, decoder, room=256):
        config, sizes = decoder.config, decoder.config.recurrence
        self.decoder, self.pages, self.length, self.predicted = decoder, room // PAGE, 0, 0

        def unset(*shape, dtype=decoder.weights.embedding.dtype):
            return torch.full(shape, float("nan"), dtype=dtype, device=decoder.angles.device)

        def cache(recurrent):
            if not recurrent:
                return tuple(unset(2, self.pages, PAGE, config.kv_heads, config.head_size))
            state = unset(1, sizes.value_heads, sizes.key_size, sizes.value_size, dtype=torch.float32)
            return unset(1, sizes.width - 1, sizes.channels), state

        self.caches, self.predictor_cache = list(map(cache, config.recurrent)), cache(False)

    def hidden(self, token_ids):
        self.length += len(token_ids)
        return self.decoder.hidden(self._batch(token_ids, self.length), self.caches)

    def logits(self, token_ids):
        return self.decoder.project(self.hidden(token_ids))

    def predict(self, next_ids, hidden):
        self.predicted += len(next_ids)
        return self.decoder.predict(self._batch(next_ids, self.predicted), hidden, self.predictor_cache)

    def _batch(self, token_ids, end):
        def integers(*lists):
            return [torch.tensor(each, dtype=torch.int32, device=self.decoder.angles.device) for each in lists]

        count = len(token_ids)
        positions = range(end - count, end)
        attention = integers(token_ids, positions, positions, [range(self.pages)], [end], [0, count])
        return Batch(*attention, count, None, *integers([-1 if end == count else 0], [-1] * (count - 1) + [0]))
