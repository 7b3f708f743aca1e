"""Record the processes of a `turnback run` with no mount.

The kernel suspends each call that can change a file. The daemon resolves its paths as the caller would (`resolver`,
`locator`), saves their pre-images (`changes`), and lets the call continue. It never performs the call, which would
bypass the caller's credentials, mounts and Landlock rules.

So the daemon sees no result. It waits until the call has returned (`pending_calls`), and compares the paths with their
pre-images: that gives the post-images, or cancels the records. A call that involves the same path waits meanwhile.
A call that cannot succeed, such as a mkdir of an existing path, gets its errno from the daemon, or it could succeed
unrecorded after another process's change.

Writes are not suspended. A file is saved in full when it is opened for writing, gets its post-image when it is closed,
and is saved again for each step during which it stays open (`open_files`).
"""
