//! libFuzzer's entry to [`pinlane_fuzz::staging`].

#![cfg_attr(fuzzing, no_main)]

pinlane_fuzz::target!(staging);
