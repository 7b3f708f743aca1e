"""A scripted model for dsh. A prompt carries the tool calls to make, so the server needs no state."""

import json

from support.harnesses.event_stream import EventStreamServer
from support.harnesses.model_server import build_chat_events

SCRIPT_SEPARATOR = "\nSCRIPT "


def build_prompt(*calls, label="work"):
    return label + SCRIPT_SEPARATOR + json.dumps(calls)


def call_bash(command, **options):
    return "bash", {"command": command, "description": "run it", **options}


def call_read(path):
    return "read", {"file_path": str(path)}


def call_write(path, content):
    return "write", {"file_path": str(path), "content": content}


def call_edit(path, old, new):
    return "edit", {"file_path": str(path), "old_string": old, "new_string": new}


def call_subagent(*calls):
    return "subagent", {"description": "help", "prompt": build_prompt(*calls, label="delegated")}


class DshModel(EventStreamServer):
    def build_events(self, path, request):
        call = None
        if request.get("tools"):  # the title generator offers none
            self.requests.append(request["messages"])
            call = _find_next_call(request["messages"])
        return build_chat_events(call and {"name": call[0], "arguments": call[1]})

    def get_messages(self, role):
        """Return the messages with `role` in the newest request."""
        return [message["content"] for message in self.requests[-1] if message["role"] == role]


def _find_next_call(messages):
    answer_count = 0
    for message in reversed(messages):
        if message["role"] == "assistant":
            answer_count += 1
        elif message["role"] == "user" and SCRIPT_SEPARATOR in message["content"]:
            calls, _ = json.JSONDecoder().raw_decode(message["content"].split(SCRIPT_SEPARATOR, 1)[1])
            return calls[answer_count] if answer_count < len(calls) else None
    return None
