//! What a log or a mail puts before each line of hex.

/// The line without quotation marks, and without a log's time and whatever words follow that.
pub(super) fn strip(line: &str) -> &str {
    let unquoted = line.trim_start_matches(['>', ' ', '\t']);
    let line = if line[..line.len() - unquoted.len()].contains('>') { unquoted } else { line };
    let starts = || {
        line.split_ascii_whitespace()
            .map(|word| (word.as_ptr().addr() - line.as_ptr().addr(), word))
    };
    // A date may take three words. Text after an offset is a dump's own, whatever it looks like.
    let mut first = starts().take(4).take_while(|(_, word)| !is_offset(word));
    // tcpdump's line about a packet also begins with a time, and is kept to be recognised.
    let time = first.find(|(_, word)| is_time(word)).filter(|_| !line.contains(", length "));
    let Some((time, _)) = time else { return line };
    let words: Vec<_> = starts().filter(|(at, _)| *at > time).collect();
    let begins_hex = |(index, &(at, word)): (usize, &(usize, &str))| {
        let is_followed = words.get(index + 1).is_some_and(|(_, next)| is_hex(next));
        let is_all_the_rest = words[index..].iter().all(|(_, word)| is_hex(word));
        ((is_offset(word) && is_followed) || is_all_the_rest).then_some(at)
    };
    words.iter().enumerate().take(16).find_map(begins_hex).map_or("\n", |at| &line[at..])
}

fn is_hex(word: &str) -> bool {
    let digits = word.trim_start_matches("0x").trim_end_matches(',');
    digits.len().is_multiple_of(2)
        && !digits.is_empty()
        && digits.bytes().all(|it| it.is_ascii_hexdigit())
}

/// An offset has a colon or begins with a zero, which a year does not.
fn is_offset(word: &str) -> bool {
    let digits = word.trim_end_matches(':');
    digits.len() >= 4 && is_hex(digits) && (word.ends_with(':') || word.starts_with('0'))
}

/// As in `[91.000123]`, `12:30:59`, `2026-01-02T12:30:59.123+01:00` or `12:30:59,123`.
fn is_time(word: &str) -> bool {
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|it| it.is_ascii_digit());
    let seconds =
        word.trim_start_matches('[').split_once(']').and_then(|(inside, _)| inside.split_once('.'));
    let clock = word
        .rsplit(['T', '['])
        .next()
        .and_then(|it| it.split(['.', ',', '+', '-', 'Z', ']']).next());
    seconds.is_some_and(|(whole, fraction)| is_number(whole) && is_number(fraction))
        || clock.is_some_and(|it| {
            it.len() == 8 && it.split(':').all(|part| part.len() == 2 && is_number(part))
        })
}
