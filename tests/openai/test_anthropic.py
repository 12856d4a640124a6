"""Anthropic's Messages API, through its own client."""

import anthropic
import pydantic
import pytest

HELLO = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"extra_body": {"temperature": 0}}
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
TOOLS = [{"name": "forecast", "description": "The weather", "input_schema": SCHEMA}]


@pytest.fixture(scope="module")
def claude(client):
    with anthropic.Anthropic(
        base_url=str(client.base_url).removesuffix("v1/"),
        api_key=client.api_key,
        max_retries=0,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    ) as claude:
        yield claude


def test_a_stream_adds_up_to_the_whole_message(claude, model):
    request = {"model": model, "messages": HELLO, "system": "Answer briefly."}
    whole = claude.messages.create(**request, **GREEDY, max_tokens=12)
    with claude.messages.stream(**request, **GREEDY, max_tokens=12) as stream:
        text = "".join(stream.text_stream)
        final = stream.get_final_message()
    assert "Paris" in text
    assert text == whole.content[0].text == final.content[0].text
    assert (final.stop_reason, final.usage.output_tokens) == (whole.stop_reason, whole.usage.output_tokens)
    assert final.usage.cache_read_input_tokens > 0
    count = claude.messages.count_tokens(**request).input_tokens
    assert count == final.usage.input_tokens + final.usage.cache_read_input_tokens


def test_a_turn_is_continued_up_to_a_stop_sequence(claude, model):
    messages = [*HELLO, {"role": "assistant", "content": "The capital of France is"}]
    message = claude.messages.create(model=model, messages=messages, max_tokens=8, stop_sequences=["."], **GREEDY)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (" Paris", "stop_sequence", ".")


def test_a_call_is_streamed_and_its_result_taken_back(claude, model):
    request = {"model": model, "tools": TOOLS, **GREEDY}
    choice = {"type": "tool", "name": "forecast"}
    with claude.messages.stream(**request, messages=HELLO, tool_choice=choice, max_tokens=40) as stream:
        message = stream.get_final_message()
    [call] = message.content
    assert (message.stop_reason, call.name) == ("tool_use", "forecast")
    assert call.input["city"] in SCHEMA["properties"]["city"]["enum"]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"}
    messages = [*HELLO, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    assert claude.messages.create(**request, messages=messages, max_tokens=1).usage.cache_read_input_tokens > 0


def test_an_answer_is_parsed_into_a_model(claude, model):
    class Answer(pydantic.BaseModel):
        is_paris: bool

    message = claude.messages.parse(model=model, messages=HELLO, max_tokens=40, output_format=Answer, **GREEDY)
    assert isinstance(message.parsed_output, Answer)


def test_a_refusal_raises_the_clients_own_error(claude):
    with pytest.raises(anthropic.NotFoundError) as caught:
        claude.messages.create(model="other", messages=HELLO, max_tokens=1)
    assert caught.value.body["error"]["type"] == "not_found_error"
    assert caught.value.request_id.startswith("req_")
