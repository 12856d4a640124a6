"""Chat, completions, models and the tokenizer."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]


def test_chat_answers_alike_whole_and_streamed(client, model):
    request = {"model": model, "messages": CAPITAL, "temperature": 0, "max_completion_tokens": 12}
    whole = client.chat.completions.create(**request)
    assert "Paris" in whole.choices[0].message.content

    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens > 0


def test_clients_at_once_get_what_they_would_alone(client, model):
    def reply(seed):
        chunks = client.chat.completions.create(model=model, messages=CAPITAL, seed=seed, max_tokens=8, stream=True)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(reply, range(8)))
    assert together[3] == reply(3) and len(set(together)) > 1


def test_the_stream_helper_gathers_choices_and_logprobs(client, model):
    with client.chat.completions.stream(
        model=model, messages=CAPITAL, n=2, seed=1, max_tokens=4, logprobs=True, top_logprobs=3
    ) as stream:
        choices = stream.until_done().current_completion_snapshot.choices
    assert len(choices) == 2
    for choice in choices:
        entries = choice.logprobs.content
        assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
        assert all(len(entry.top_logprobs) == 3 and entry.logprob <= entry.top_logprobs[0].logprob for entry in entries)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_echo_and_stop(client, model):
    request = {"model": model, "prompt": "1, 2, 3, 4,", "temperature": 0, "stop": " 7"}
    choice = client.completions.create(**request).choices[0]
    assert (choice.text, choice.finish_reason) == (" 5, 6,", "stop")

    # The client's types have no room for the nulls that OpenAI itself sends in these two cases.
    lenient = client.with_options(_extra_kwargs={"_strict_response_validation": False})
    assert "".join(chunk.choices[0].text for chunk in lenient.completions.create(**request, stream=True)) == choice.text
    echo = lenient.completions.create(**request, echo=True, logprobs=2, max_tokens=1).choices[0]
    assert "".join(echo.logprobs.tokens) == echo.text == "1, 2, 3, 4, "
    assert all(map(echo.text.startswith, echo.logprobs.tokens, echo.logprobs.text_offset))
    assert echo.logprobs.token_logprobs[0] is None and -1 < echo.logprobs.token_logprobs[-1] < 0


def test_models_and_the_tokenizer(client, model):
    [listed] = client.models.list()
    assert (listed.id, listed.max_model_len) == (model, 1024)
    assert client.models.retrieve(model) == listed

    def post(path, body):
        return client.post(str(client.base_url.join(path)), cast_to=object, body=body)

    text = "<|im_start|> is text here 🌍"
    tokens = post("/tokenize", {"messages": [{"role": "user", "content": text}]})["tokens"]
    assert tokens.count(tokens[0]) == 3
    assert post("/detokenize", {"tokens": tokens})["prompt"].endswith(
        f"user\n{text}<|im_end|>\n<|im_start|>assistant\n"
    )


def test_refusals_become_the_clients_exceptions(client, model):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="other", messages=CAPITAL)
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(model=model, messages=CAPITAL, max_tokens=1024, stream=True)
    assert refusal.value.code == "context_length_exceeded"
