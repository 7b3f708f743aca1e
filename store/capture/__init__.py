"""Record, then mutate.

For each change, `recorder` has `pre_images` append the path's pre-image to the intent log, and only then performs
the change. If the change fails, it cancels the record. A step saves a path once: `post_images` tracks the signature
that each change left, and the pre-image is read again only if another actor has touched the path since. `swaps`
replaces several files atomically, through a `staging` directory.

No call here blocks for long. One that needs a large copy (`copy_cache`) or more disk space raises a `WouldBlock` from
`errors` before it has changed anything. The caller resolves that, and calls again.
"""
