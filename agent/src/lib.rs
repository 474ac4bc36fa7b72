//! The guest's init and command server, and its wire protocol.
