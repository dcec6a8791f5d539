"""A real client of onnxruntime, piper-tts, with only the session class swapped."""

import numpy as np
import onnxruntime
import piper
from huggingface_hub import hf_hub_download

import anyshape

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
TEXT = "Compile once. Then run the model at any shape that you like."


def test_piper_says_the_same(monkeypatch):
    files = [hf_hub_download("rhasspy/piper-voices", name) for name in (VOICE, f"{VOICE}.json")]
    without_noise = piper.SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
    theirs = piper.PiperVoice.load(*files)
    monkeypatch.setattr(onnxruntime, "InferenceSession", anyshape.InferenceSession)
    ours = piper.PiperVoice.load(*files)
    got, want = (
        [sentence.audio_float_array for sentence in voice.synthesize(TEXT, without_noise)]
        for voice in (ours, theirs)
    )
    assert len({len(audio) for audio in got}) == 2
    for a, b in zip(got, want, strict=True):
        assert np.linalg.norm(a - b) < 1e-3 * np.linalg.norm(b)
    assert ours.session._model.stats.compilations == 1
