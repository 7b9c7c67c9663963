"""Verification hides a draft that lost its image, so these tests compare the draft's own logits."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

import cgbackend
from cgbackend import Batch, Config, Runner
from cgbackend.integrations.paged import PagedModel
from examples.eagle import EagleDraft
from examples.paging import Pages, Request, Span, multimodal_tensors
from examples.speculative import SpeculativeEngine
from tests.helpers import tiny_model
from tests.serving.workload import Uncaptured, assert_same_caches, generated, modes, record

K = 3
CONFIG = Config(compiler="eager", cudagraph_capture_sizes=[16], max_num_seqs=4, num_speculative_tokens=K)
TOLERANCE = {"rtol": 1e-3, "atol": 2e-3}
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


def tiny_vlm():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.2}
    text = tiny_model(layers=1).config.to_dict()
    options = {"image_token_id": 255, "pad_token_id": 0, "scale_factor": 2, "initializer_range": 0.2}
    config = AutoConfig.for_model("idefics3", text_config=text, vision_config=vision, **options)
    return AutoModelForImageTextToText.from_config(config)


def smolvlm():
    return AutoModelForImageTextToText.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct", dtype=torch.float32)


class Scene:
    """A model, two images, and a draft's first pass for each of text, image A, image B, text."""

    def __init__(self, model):
        self.model, size = model, model.config.vision_config.image_size
        ramp = torch.linspace(-1, 1, size, device=model.device).expand(3, size, size)
        self.pixels = torch.stack([ramp, (9 * ramp.mT).sin()])[:, None]
        self.images = [torch.cat(list(model.get_image_features(p[None]).pooler_output)) for p in self.pixels]

        # Three requests advance by 1 + K tokens a step. The first and the last have images.
        requests = [Request(torch.randint(2, 200, (17,)).tolist(), 1) for _ in range(3)]
        for request, rows in ((requests[0], [0, 1]), (requests[2], [2, 3])):
            starts = zip((5, 10), self.images, strict=True)
            request.multimodal = {start + i: image[row] for start, image in starts for i, row in enumerate(rows)}
            for position in request.multimodal:
                request.tokens[position] = model.config.image_token_id
        target = PagedModel(model, 16, 4, hidden_states=True, multimodal="live")
        pages, self.steps = Pages(target, 16), []
        assert all(pages.reserve(request, 16) for request in requests)
        for start in range(0, 16, 1 + K):
            spans, shifted = (
                [Span(r, start, r.tokens[start + shift :][: 1 + K]) for r in requests] for shift in (0, 1)
            )
            _, hidden = Uncaptured(target).run(None, **pages.tensors(spans), **multimodal_tensors(spans))
            self.steps.append(pages.tensors(shifted) | multimodal_tensors(shifted, 1) | {"hidden": hidden})
        assert ["multimodal" in step for step in self.steps] == [False, True, True, False]

        self.eager = EagleDraft(model, 16, 4, multimodal="live")
        self.logits = [Uncaptured(self.eager).run(None, **step)[0] for step in self.steps]

    def draft_runner(self, route):
        draft = EagleDraft(self.model, 16, 4, multimodal=route)
        runner = Runner(draft, CONFIG, draft.inputs(4))
        runner.capture(progress=False)
        return draft, runner


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="module", params=[tiny_vlm, pytest.param(smolvlm, marks=[pytest.mark.hub, pytest.mark.slow])])
def scene(request, device):
    torch.manual_seed(0)
    with torch.no_grad():
        return Scene(request.param().to(device).eval())


def batch(live=False):
    return Batch(3 * (1 + K), 3, uniform_decode=True, live_multimodal=live)


@pytest.mark.parametrize(("route", "image_mode"), [("live", "PIECEWISE"), ("staged", "FULL")])
def test_text_image_image_text_gives_eagers_draft_logits(scene, route, image_mode):
    draft, runner = scene.draft_runner(route)
    steps = record(runner)
    for _ in range(2):  # a live step is another path through the model, so the first one is a warm-up
        for cache in draft.caches.buffers():
            cache.zero_()
        for step, expected in zip(scene.steps, scene.logits, strict=True):
            logits, _ = runner.run(batch(live=route == "live" and "multimodal" in step), **step)
            torch.testing.assert_close(logits, expected, **TOLERANCE)
        assert_same_caches(draft, scene.eager, 2e-3)
    first = "NONE" if route == "live" else "FULL"
    assert [step.mode for step in steps] == ["FULL", first, image_mode, "FULL", "FULL", image_mode, image_mode, "FULL"]


def test_withholding_live_multimodal_is_refused_and_a_lost_image_is_visible(scene):
    draft, runner = scene.draft_runner("live")
    text, image = scene.steps[:2]
    runner.run(batch(), **text)
    before = [cache.clone() for cache in draft.caches.buffers()]
    with pytest.raises(ValueError, match=r"multimodal is live, but .* does not say live_multimodal=True"):
        runner.run(batch(), **image)
    assert all(map(torch.equal, draft.caches.buffers(), before))

    # What a runner without that check would do: replay the text graph, which has no input for the image.
    logits, _ = runner.run(batch(), **image | {"multimodal": None})
    assert cgbackend.stats().steps == {"FULL": 2, "PIECEWISE": 0, "NONE": 0}
    wrong = ~torch.isclose(logits, scene.logits[1], **TOLERANCE).all(-1)
    assert wrong.tolist() == [True, False, True]

    # An all-false mask is not live, so it needs no flag.
    unmasked = image | {"multimodal_mask": torch.zeros(12, dtype=torch.bool)}
    torch.testing.assert_close(runner.run(batch(), **unmasked)[0], logits)
    assert cgbackend.stats().steps["FULL"] == 3


@pytest.mark.parametrize("route", [pytest.param("live", marks=pytest.mark.slow), "staged"])
def test_the_loop_with_an_image_gives_the_tokens_of_generate(scene, route):
    model, image = scene.model, scene.images[0]
    prompt = [*range(20, 33), *[model.config.image_token_id] * len(image), 40, 41]  # the image spans two chunks
    requests = [Request([7, 8, 9], 8), Request(prompt, 6, arrival=1, multimodal=dict(enumerate(image, 13)))]
    target = PagedModel(model, 16, logits_per_request=1 + K, hidden_states=True, multimodal=route)
    engine = SpeculativeEngine(target, EagleDraft(model, 16, multimodal=route), CONFIG, 128)
    engine.runner.capture(progress=False)
    engine.draft_runner.capture(progress=False)
    verified, drafted = record(engine.runner), record(engine.draft_runner)

    expected = [generated(model, requests[0]), generated(model, requests[1], pixel_values=scene.pixels[:1])]
    assert engine.generate(requests) == expected
    assert modes(verified + drafted, decode=True) == {"FULL"}
    assert any(step.batch.live_multimodal for step in drafted) == (route == "live")
