//! libFuzzer's entry to [`pinlane_fuzz::bitmap`].

#![cfg_attr(fuzzing, no_main)]

pinlane_fuzz::target!(bitmap);
