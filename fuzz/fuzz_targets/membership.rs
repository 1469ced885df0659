//! libFuzzer's entry to [`pinlane_fuzz::membership`].

#![cfg_attr(fuzzing, no_main)]

pinlane_fuzz::target!(membership);
