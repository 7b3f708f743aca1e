"""A model that makes scripted tool calls, in the API dialects of Codex, Gemini CLI and OpenCode."""

import json
import uuid

from support.harnesses.event_stream import EventStreamServer


class ScriptedModel(EventStreamServer):
    def __init__(self):
        # Each request that offers tools takes the next call. None, or an empty list, produces a text answer.
        self.script = []
        super().__init__()

    def build_events(self, path, request):
        call = None
        if request.get("tools"):
            self.requests.append(json.dumps(request, ensure_ascii=False))
            call = self.script.pop(0) if self.script else None
        if "/responses" in path:
            return _build_responses_events(call)
        return build_chat_events(call) if "/chat/" in path else _build_gemini_events(call)


def _build_responses_events(call):
    identifier = uuid.uuid4().hex
    item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "done"}]}
    if call:
        item = {**call, "type": "function_call", "call_id": identifier, "arguments": json.dumps(call["arguments"])}
    return [
        {"type": "response.created", "response": {"id": identifier}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": identifier}},
    ]


def _build_gemini_events(call):
    part = {"functionCall": {"name": call["name"], "args": call["arguments"]}} if call else {"text": "done"}
    return [{"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}]


def build_chat_events(call):
    delta = {"content": "done"}
    if call:
        function = {"name": call["name"], "arguments": json.dumps(call["arguments"])}
        delta = {"tool_calls": [{"index": 0, "id": uuid.uuid4().hex, "type": "function", "function": function}]}
    return [
        {"choices": [{"index": 0, "delta": {"role": "assistant", **delta}}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls" if call else "stop"}]},
        "[DONE]",
    ]
