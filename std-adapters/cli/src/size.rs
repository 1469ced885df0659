//! Byte counts, as people write and read them.

use std::fmt;

const PREFIXES: [char; 6] = ['K', 'M', 'G', 'T', 'P', 'E'];

/// Reads `4096`, `4k`, `4KB`, `4 KiB` or `1.5M`. Every unit is a power of 1024.
pub(crate) fn parse(text: &str) -> Result<usize, &'static str> {
    const EXPECTED: &str = "expected a size in bytes, such as 4096, 4k, 16M or \"1.5 GiB\"";
    const TOO_LARGE: &str = "that size is too large to fit in any memory";

    let text = text.trim();
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let number = &text[..text.len() - unit.len()];
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if whole.len() + fraction.len() == 0 || fraction.contains('.') {
        return Err(EXPECTED);
    }
    let scale = scale_of(unit.trim_start()).ok_or(EXPECTED)?;

    // Whole numbers throughout, because a float would round a large size silently.
    let fraction = fraction.trim_end_matches('0');
    let digits: u128 = format!("0{whole}{fraction}").parse().map_err(|_| TOO_LARGE)?;
    let scaled = digits.checked_mul(scale).ok_or(TOO_LARGE)?;
    let divisor = u32::try_from(fraction.len()).ok().and_then(|places| 10u128.checked_pow(places));
    match divisor {
        Some(divisor) if scaled.is_multiple_of(divisor) => {
            (scaled / divisor).try_into().or(Err(TOO_LARGE))
        }
        _ => Err("that size is not a whole number of bytes"),
    }
}

fn scale_of(unit: &str) -> Option<u128> {
    let unit = unit.to_ascii_uppercase();
    if matches!(unit.as_str(), "" | "B") {
        return Some(1);
    }
    let power = PREFIXES
        .iter()
        .position(|&prefix| matches!(unit.strip_prefix(prefix), Some("" | "B" | "IB")))?;
    Some(1024 << (10 * power))
}

/// Shows a byte count in the largest unit that it fills.
pub(crate) struct Bytes(pub u128);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog2() as usize / 10).min(PREFIXES.len());
        let scale = 1 << (10 * power);
        match power.checked_sub(1).map(|index| PREFIXES[index]) {
            None => write!(f, "{} B", self.0),
            Some(prefix) if self.0.is_multiple_of(scale) => {
                write!(f, "{} {prefix}iB", self.0 / scale)
            }
            Some(prefix) => write!(f, "{:.2} {prefix}iB", self.0 as f64 / scale as f64),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_unit_is_a_power_of_1024() {
        for text in ["4096", "4096B", "4k", "4K", "4KB", "4kb", "4KiB", "4 KiB", " 4.0k\r\n"] {
            assert_eq!(parse(text), Ok(4096), "{text}");
        }
        assert_eq!(parse("0"), Ok(0));
        assert_eq!(parse("3 MB"), Ok(3 << 20));
        assert_eq!(parse("1.5GiB"), Ok(3 << 29));
        assert_eq!(parse(".25k"), Ok(256));
    }

    #[test]
    fn anything_else_is_refused_with_its_reason() {
        for text in ["", "k", ".", "-4", "4x", "4 K B", "1,000", "1e3", "1.2.3", "0x10", "4é"] {
            assert!(parse(text).unwrap_err().starts_with("expected"), "{text}");
        }
        for text in ["16E", "18446744073709551616", &"9".repeat(50)] {
            assert!(parse(text).unwrap_err().contains("too large"), "{text}");
        }
        for text in ["1.5", "0.3k", &format!("0.{}1", "0".repeat(50))] {
            assert!(parse(text).unwrap_err().contains("whole number"), "{text}");
        }
    }

    #[test]
    fn sizes_are_shown_in_the_largest_unit_they_fill() {
        let shown = [0, 1023, 1024, 8_000_008, 1 << 70].map(|bytes| Bytes(bytes).to_string());
        assert_eq!(shown, ["0 B", "1023 B", "1 KiB", "7.63 MiB", "1024 EiB"]);
    }
}
