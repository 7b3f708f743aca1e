"""All operation families of one mount."""

from turnback.overlayfs.helper.event_replay import SyntheticEntries
from turnback.overlayfs.operations.attributes import AttributeOperations
from turnback.overlayfs.operations.context import MountContext
from turnback.overlayfs.operations.file_io import FileOperations
from turnback.overlayfs.operations.lookup import LookupOperations
from turnback.overlayfs.operations.modify import InodeModifier
from turnback.overlayfs.operations.namespace import NamespaceOperations
from turnback.overlayfs.operations.readdir import ReaddirOperations
from turnback.overlayfs.operations.xattrs import XattrOperations


class OperationFamilies:
    def __init__(self, context: MountContext, synthetic_entries: SyntheticEntries) -> None:
        modifier = InodeModifier(context)
        self.lock_guard = modifier.lock_guard
        self.lookups = LookupOperations(context)
        self.attributes = AttributeOperations(context, modifier, synthetic_entries)
        self.xattrs = XattrOperations(context, modifier)
        self.directories = ReaddirOperations(context)
        self.files = FileOperations(context, modifier)
        self.namespace = NamespaceOperations(context, modifier.lock_guard)
