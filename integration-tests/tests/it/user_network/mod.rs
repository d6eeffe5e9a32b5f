//! `--network user`, `--publish` and `--allow`.
