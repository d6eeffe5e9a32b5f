//! The `fleet` scenario, for more seeds than the lab host has time for.

use ebb_integration_tests::simulator::fleet::run;

#[test]
fn jobs_are_unaffected_at_twice_the_hosts_memory_and_slow_down_little_at_eight_times() {
    for seed in 1..=8 {
        let reference = run(seed, 1, false);
        let roomy = run(seed, 2, true);
        let [mean, _, cpu] = roomy.ratios(&reference);
        assert!(mean <= 1.01 && cpu <= 1.03, "seed {seed}: {mean} {cpu}");
        assert!(roomy.host.guests.iter().all(|guest| guest.decisions.is_empty()));

        let [mean, slowest, cpu] = run(seed, 8, true).ratios(&reference);
        let [mean_without, ..] = run(seed, 8, false).ratios(&reference);
        assert!(
            mean <= mean_without.min(1.4) && slowest <= 2.0 && cpu <= 2.5,
            "seed {seed}: {mean} {slowest} {cpu}"
        );
    }
}
