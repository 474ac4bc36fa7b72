//! Runs machines and joins them with a switch.
