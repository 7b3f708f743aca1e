"""The socket protocol of docs/protocol.md. No module here does I/O.

`framing` encodes lines, `requests` validates them, `replies` types the results, and `errors` defines the error codes.
Only `requests` imports msgspec; clients do not import it, which keeps their start-up short.
"""
