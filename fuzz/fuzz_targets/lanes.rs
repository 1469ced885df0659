//! libFuzzer's entry to [`pinlane_fuzz::lanes`].

#![cfg_attr(fuzzing, no_main)]

pinlane_fuzz::target!(lanes);
