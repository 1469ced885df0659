//! libFuzzer's entry to [`pinlane_fuzz::pool`].

#![cfg_attr(fuzzing, no_main)]

pinlane_fuzz::target!(pool);
