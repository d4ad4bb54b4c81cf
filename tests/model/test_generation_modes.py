"""Each way to call `generate` gives torch's results, and graphs serve its steps."""

import copy
import functools
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from common import assert_close, relative_error

import remotetensor as rt
from model import zoo
from model.generators import TOKENS, ModelPair, build, prompt

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


def on(quick, *slow):
    """Parametrizes a test by `pair`. A family may end in ":int8"."""
    cases = [*filter(None, [quick]), *(pytest.param(x, marks=pytest.mark.slow) for x in slow)]
    return pytest.mark.parametrize("pair", cases, indirect=True)


@pytest.fixture
def pair(request):
    return ModelPair(*request.param.split(":"))


@pytest.fixture
def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(zoo.VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w1", padding_side="left"
    )


def cache_of(output):
    return output.get("cache") or output["past_key_values"]


def assert_same_caches(actual, expected):
    for ours, theirs in zip(actual.layers, expected.layers, strict=True):
        assert ours.get_seq_length() == theirs.get_seq_length()
        assert type(ours.get_seq_length()) is int
        assert_close((ours.keys, ours.values), (theirs.keys, theirs.values), rtol=0.05, atol=0.05)


@on("llama", "mistral:int8", "bart")
def test_sampling_under_a_seed(pair):
    options = {"do_sample": True, "top_p": 0.9, "top_k": 20, "temperature": 1.3}
    pair.settle(**options, repetition_penalty=1.2, no_repeat_ngram_size=2)


@on(None, "gpt2", "bart")
def test_rows_stop_at_their_own_times(pair):
    class AfterTen(transformers.StoppingCriteria):
        def __call__(self, ids, scores, **_):
            return torch.full((len(ids),), ids.shape[1] >= whole.shape[1] - TOKENS + 10)

    inputs = prompt(pair.name, 6, 3)
    whole = pair.generate(inputs)[1].sequences
    end = int(whole[0, 3 - TOKENS])
    actual, _ = pair.settle(inputs, eos_token_id=end, stopping_criteria=[AfterTen()])
    assert actual.sequences.shape[1] < whole.shape[1] and actual.sequences[0, -1] == 1


@on("llama:int8", "gemma2")
def test_a_streamer_on_another_thread(pair, tokenizer):
    inputs = prompt(pair.name) | {"max_new_tokens": TOKENS}
    expected = pair.reference.generate(**inputs)[0, -TOKENS:]
    with ThreadPoolExecutor(1) as pool:
        for _ in range(3):
            pair.steps = []
            streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
            reply = pool.submit(pair.model.generate, **inputs, streamer=streamer)
            assert "".join(streamer) == tokenizer.decode(expected)
            reply.result()
    pair.assert_served()


@on("llama", "gemma3_text", "mistral:int8")
def test_turns_on_one_cache(pair):
    ids, caches = prompt(pair.name)["input_ids"], [{}, {}]
    for length in (3, 4, 2, 5):
        outputs = pair.generate({"input_ids": ids}, *caches)
        caches = [{"past_key_values": cache_of(x)} for x in outputs]
        ids = torch.cat([outputs[1].sequences, prompt(pair.name, length)["input_ids"]], 1)
    pair.assert_served()
    assert_same_caches(*map(cache_of, outputs))


@on(None, "llama", "gemma2")
def test_copies_of_a_prompts_cache(pair):
    outputs = pair.settle()
    shared = list(map(cache_of, outputs))
    for length in (3, 4, 2):
        ids = torch.cat([outputs[1].sequences, prompt(pair.name, length)["input_ids"]], 1)
        pair.generate({"input_ids": ids}, *({"past_key_values": copy.deepcopy(x)} for x in shared))
    pair.assert_served()
    assert_same_caches(*shared)


@on("llama", "gemma2", "gpt2:int8", "bloom", "mixtral", "mamba", "t5")
def test_a_padded_batch(pair):
    pair.settle(prompt(pair.name, 6, 3))
    pair.generate(prompt(pair.name, 7, 5))
    pair.assert_served()
    assert not pair.steps_in_torch()


@on("llama", "mistral", "lfm2", "bart", "whisper")
def test_beam_search(pair):
    pair.settle(prompt(pair.name, 6, 2), num_beams=3, num_return_sequences=2)


@on(None, "llama", "gemma2")
def test_prompt_lookup(pair):
    inputs = {"input_ids": torch.tensor([[5, 6, 7, 5, 6, 7, 5, 6, 8, 9, 5, 6, 7, 5, 6]])}
    pair.settle(inputs, prompt_lookup_num_tokens=3, max_new_tokens=30)


@on(None, "llama", "mistral", "t5")
def test_assisted_decoding(pair):
    def assistant():
        model = build(pair.name)
        model.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
        with torch.no_grad():  # So that some of its tokens are refused.
            torch.manual_seed(1)
            for weight in model.parameters():
                weight += 0.1 * weight.std() * torch.randn_like(weight)
        return {"assistant_model": model}

    ours, theirs = assistant(), assistant()
    rt.accelerate(ours["assistant_model"], compile=True)
    pair.strays += 1  # The last may have no draft to check.
    pair.settle(prompt(pair.name, 14), ours, theirs, max_new_tokens=30)
    assert rt.explain(ours["assistant_model"]).captured[""] > 30


@on("llama", "mistral:int8", "t5")
def test_a_static_cache(pair):
    pair.settle(cache_implementation="static")
    assert not pair.steps_in_torch()
    assert "attention_over_cache(" in str(pair.steps[-1])


@on("llama", "whisper")
def test_suppressed_tokens_are_looked_up_natively(pair):
    favourite = int(pair.generate()[0].sequences[0, -1])
    with rt.profile() as profile:
        actual, _ = pair.generate(suppress_tokens=[favourite], begin_suppress_tokens=[2, 3])
    assert favourite not in actual.sequences[0, -TOKENS:]
    assert profile.native["isin"] == 2 * TOKENS


def test_no_trace_of_ours_is_left_in_a_pickle_or_a_restored_model():
    plain, model = build("llama"), rt.accelerate(build("llama"), compile=True)
    copied = copy.deepcopy(model)
    assert copied._get_logits_processor.__self__ is copied.forward
    assert b"remotetensor" not in pickle.dumps(model)
    assert vars(rt.restore(model)).keys() == vars(plain).keys()


@on(None, "gpt2", "qwen3_moe", "t5")
def test_scores_and_hidden_states(pair):
    pair.settle()
    actual, _ = pair.settle(output_scores=True, output_hidden_states=True)
    assert len(actual.scores) == TOKENS and any("hidden_states" in key for key in actual)


@on(None, "llama")
def test_attention_weights(pair):
    for model in (pair.model, pair.reference):
        model.set_attn_implementation("eager")
    assert len(pair.settle(output_attentions=True)[0].attentions) == TOKENS


@on(None, "llama", "mamba")
def test_inference_mode_comes_and_goes(pair):
    for is_on in (True, False, True):
        with torch.inference_mode(is_on):
            pair.settle()


@pytest.mark.slow
@pytest.mark.parametrize("weights", [None, "int8"])
def test_adapters_switched_between_calls(weights):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        config.task_type = "CAUSAL_LM"
        model = peft.get_peft_model(model, config, "first")
        model.add_adapter("second", copy.deepcopy(config))
        return model.eval()

    pair, replies = ModelPair("llama", weights, adapted), set()
    for name in ("first", "second", "first", "second"):
        for model in (pair.model, pair.reference):
            model.set_adapter(name)
        replies.add(str(pair.settle()[1].sequences))
    assert rt.explain(pair.model).graphs <= 4
    with pair.model.disable_adapter(), pair.reference.disable_adapter():
        replies.add(str(pair.settle()[1].sequences))
    assert len(replies) == 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_bfloat16(name):
    """Rounding may change a token, so torch is made to follow ours."""
    pair = ModelPair(name, change=lambda model: model.bfloat16())
    options = {"max_new_tokens": TOKENS, "return_dict_in_generate": True, "output_logits": True}
    for _ in range(3):
        pair.steps = []
        actual = pair.model.generate(**prompt(name), **options)
    pair.assert_served()
    with torch.no_grad():
        expected = pair.reference(actual.sequences[:, :-1]).logits[:, -TOKENS:]
    assert relative_error(torch.stack(actual.logits, 1), expected.float()) < 0.05


@on(None, "qwen3")
def test_a_pipeline(pair, tokenizer):
    make = functools.partial(transformers.pipeline, "text-generation", tokenizer=tokenizer)
    ours, theirs = make(model=pair.model), make(model=pair.reference)
    options = {"max_new_tokens": TOKENS, "do_sample": False, "batch_size": 2}
    for texts in (["w5 w9 w7", "w8 w20"], ["w4 w6", "w11 w12 w13 w14"]):
        pair.steps = []
        assert ours(texts, **options) == theirs(texts, **options)
    pair.assert_served()


@on(None, "gemma3_text")
def test_a_mix_of_calls_does_not_exhaust_the_graphs(pair):
    name = pair.name
    calls = [
        {"inputs": prompt(name, 5)},
        {"inputs": prompt(name, 6, 3)},
        {"inputs": prompt(name, 20), "do_sample": True},
        {"inputs": prompt(name, 7), "num_beams": 2},
        {"inputs": prompt(name, 4), "cache_implementation": "static"},
    ]
    for options in calls:
        pair.generate(**options)
    for options in calls:
        pair.settle(**options)


@on(None, "llama", "mistral")
def test_a_prompt_in_pieces(pair):
    pair.generate(prompt(pair.name, 12), prefill_chunk_size=4)
    assert all(pair.steps[-TOKENS // 2 :])
