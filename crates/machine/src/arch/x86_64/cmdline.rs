//! Removing kernel parameters that cannot work on this machine.

/// Pairs of a parameter and its replacement. Each parameter makes Linux ignore the I/O APIC. On a
/// hardware-reduced ACPI machine there is no PIC to fall back on, so no device IRQ would arrive.
const REPLACEMENTS: [(&str, &str); 7] = [
    ("noapic", ""),
    ("nolapic", ""),
    ("disableapic", ""),
    ("acpi=noirq", ""),
    ("pci=noacpi", ""),
    ("nosmp", "maxcpus=1"),
    ("maxcpus=0", "maxcpus=1"),
];

/// Applies [`REPLACEMENTS`] to a command line, and logs a warning for each.
pub fn sanitize(command_line: &str) -> String {
    let mut is_quoted = false;
    let mut is_for_init = false;
    let pieces = command_line.split_inclusive(|c: char| {
        is_quoted ^= c == '"';
        c.is_ascii_whitespace() && !is_quoted
    });
    let sanitized = pieces.map(|piece| {
        let word = piece.trim_ascii_end();
        is_for_init |= word == "--";
        if word == "loglevel=0" && !is_for_init {
            tracing::warn!("loglevel=0 hides a kernel panic, which then passes for a reboot; use loglevel=1");
        }
        match REPLACEMENTS.iter().find(|(harmful, _)| *harmful == word && !is_for_init) {
            None => piece.to_owned(),
            Some((_, replacement)) => {
                let action = if replacement.is_empty() {
                    "dropped from".into()
                } else {
                    format!("replaced by {replacement} on")
                };
                tracing::warn!(
                    "{word} is {action} the kernel's command line: it turns off the I/O APIC, which every device here needs"
                );
                piece.replacen(word, replacement, 1)
            }
        }
    });
    sanitized.collect()
}

#[cfg(test)]
mod tests {
    use super::sanitize;

    #[test]
    fn only_whole_words_for_the_kernel_are_changed() {
        assert_eq!(sanitize("noapic ro\tnosmp nolapic"), " ro\tmaxcpus=1 ");
        for line in ["noapictimer x=noapic", "x=\"a noapic b\"  ro", "ro -- noapic", ""] {
            assert_eq!(sanitize(line), line);
        }
    }
}
