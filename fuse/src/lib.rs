//! One read-only file system over store objects, for FUSE and virtio-fs.
