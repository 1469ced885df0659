//! libFuzzer's entry to [`pinlane_fuzz::ranges`].

#![cfg_attr(fuzzing, no_main)]

pinlane_fuzz::target!(ranges);
