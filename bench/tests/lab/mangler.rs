//! A seeded fuzzer. It mangles valid inputs word by word, so that most of each still gets past the first check.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

const ODD_WORDS: &str = "0 -0 -1 1 0.0001 .5 5. 65536 2147483648 4294967295 4294967296 9223372036854775807 \
    -9223372036854775808 18446744073709551615 170141183460469231731687303715884105728 1e18 1e308 1e-400 1e2147483647 \
    inf -inf nan 0% 101% 1e9% 8Ei 99999999d 0s 1us null true [] {} \"\" root . .. * é İ \u{feff} \u{202e} \0";

fn words(text: &[u8]) -> Vec<&[u8]> {
    let is_in_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"._-%".contains(byte);
    text.chunk_by(|a, b| is_in_word(a) && is_in_word(b)).collect()
}

fn mangle(sample: &[u8], other: &[u8], random: &mut Xoshiro256PlusPlus) -> Vec<u8> {
    let (mut own, other) = (words(sample), words(other));
    let odd =
        Vec::from_iter(ODD_WORDS.split(' ').map(str::as_bytes).chain([&b"\xff"[..], b"\n", b"\r", b" "]));
    for _ in 0..random.random_range(1..=3) {
        let numbers =
            Vec::from_iter((0..own.len()).filter(|at| own[*at].first().is_some_and(u8::is_ascii_digit)));
        let at = random.random_range(0..own.len());
        let stretch = at..own.len().min(at + random.random_range(1..30));
        match random.random_range(0..10) {
            0..5 => own[numbers.choose(random).copied().unwrap_or(at)] = odd.choose(random).unwrap(),
            5 => own.insert(at, odd.choose(random).unwrap()),
            6 => own[at] = other.choose(random).unwrap(),
            7 => own[at] = &own[at][..own[at].len() / 2],
            8 => _ = own.splice(at..at, own[stretch].to_vec()),
            _ => own[stretch].fill(b""),
        }
    }
    own.concat()
}

/// `accepts` must not panic, must take each sample as it is, and must take some mangled ones but not all.
/// `OHM_TEST_EFFORT` multiplies the number of cases.
pub fn fuzz(samples: &[&str], cases: usize, accepts: impl Fn(&[u8]) -> bool) {
    samples.iter().for_each(|sample| assert!(accepts(sample.as_bytes()), "this is refused: {sample}"));
    let cases = cases * std::env::var("OHM_TEST_EFFORT").map_or(1, |times| times.parse().unwrap());
    let (mut random, mut accepted, mut fatal) = (Xoshiro256PlusPlus::seed_from_u64(1), 0, Vec::new());
    for _ in 0..cases {
        let [sample, other] = [(); 2].map(|()| samples.choose(&mut random).unwrap().as_bytes());
        let input = mangle(sample, other, &mut random);
        match catch_unwind(AssertUnwindSafe(|| accepts(&input))) {
            Ok(is_accepted) => accepted += usize::from(is_accepted),
            Err(_) => fatal.push(String::from_utf8_lossy(&input).into_owned()),
        }
    }
    fatal.sort_by_key(String::len);
    assert!(fatal.is_empty(), "{} inputs cause a panic, such as:\n{}", fatal.len(), fatal[0]);
    assert!((1..cases).contains(&accepted), "{accepted} of {cases} were accepted");
}
