//! The tables here are written from the vendors' manuals, with the leaves that the filter reads or
//! changes. They are not dumps of real hosts.

use super::CpuFeature::*;
use super::*;

const EAX: usize = 0;
const EBX: usize = 1;
const ECX: usize = 2;
const EDX: usize = 3;

type Row = (u32, u32, [u32; 4]);

fn leaves(rows: &[Row]) -> Vec<Leaf> {
    let leaf = |&(function, index, [eax, ebx, ecx, edx]): &Row| Leaf {
        function,
        index,
        eax,
        ebx,
        ecx,
        edx,
        ..Leaf::default()
    };
    rows.iter().map(leaf).collect()
}

fn host(rows: &[&[Row]]) -> Host {
    let empty: Vec<_> = HOST_LEAVES.map(|function| (function, 0, [0; 4])).collect();
    let native: Vec<_> = HOST_LEAVES.map(|function| (function, 0, [function; 4])).collect();
    Host {
        supported: leaves(&[rows.concat(), empty].concat()),
        native: leaves(&native),
        has_deadline_timer: true,
    }
}

/// A host with 32 cores of two threads, and with nesting and the PMU on.
fn intel(signature: u32, rest: &[Row]) -> Host {
    let common = [
        (0, 0, [0x1f, 0x756e_6547, 0x6c65_746e, 0x4965_6e69]),
        (1, 0, [signature, 0x2b40_0800, 0x76fa_b227, 0x0fab_fbff]),
        (4, 0, [0x7c00_4121, 0x01c0_003f, 0x3f, 0]),
        (4, 3, [0x7c0f_c163, 0x0280_003f, 0xcfff, 4]),
        (4, 4, [0; 4]),
        (0xa, 0, [0x0830_0802, 0, 0, 0x8603]),
        (0xb, 0, [0, 0, 0, 0x2b]),
        (0x8000_0001, 0, [0, 0, 0x121, 0x2c10_0800]),
        (0x8000_0008, 0, [0x302e, 0, 0, 0]),
    ];
    host(&[&common, rest])
}

fn sapphire_rapids(xcr0: u32) -> Host {
    let rest = [
        (7, 0, [2, 0xf1bf_2ffb, 0x1b41_5f6e, 0xafc9_4410]),
        (7, 1, [0x0020_1d30, 0, 0, 0x100]),
        (0xd, 0, [xcr0, 0xac0, 0xac0, 0]),
        (0xd, 17, [0x40, 0xac0, 2, 0]),
        (0x1d, 1, [0x0400_2000, 0x0008_0040, 0x10, 0]),
        (0x1e, 0, [0, 0x4010, 0, 0]),
        (0x1f, 0, [0, 0, 0, 0x2b]),
    ];
    intel(0x806f8, &rest)
}

fn amd(signature: u32, rest: &[Row]) -> Host {
    let common = [
        (0, 0, [0x10, 0x6874_7541, 0x444d_4163, 0x6974_6e65]),
        (1, 0, [signature, 0x2b40_0800, 0x76f8_3203, 0x078b_fbff]),
        (7, 0, [0, 0x219c_07ab, 0x0040_060c, 0xac00_0010]),
        (0xb, 0, [0, 0, 0, 0x2b]),
        (0xd, 0, [0x207, 0x988, 0x988, 0]),
        (0x8000_0001, 0, [signature, 0, 0x00c0_03f7, 0x2fd3_fbff]),
        (0x8000_000a, 0, [1, 8, 0, 0x1001_947b]),
        (0x8000_001d, 0, [0x4121, 0x01c0_003f, 0x3f, 0]),
        (0x8000_001d, 3, [0x3_c163, 0x03c0_003f, 0x7fff, 1]),
        (0x8000_001e, 0, [0x2b, 0x115, 0x301, 0]),
    ];
    host(&[&common, rest])
}

struct TestHost {
    name: &'static str,
    host: Host,
    /// The optional features that the host is expected to offer.
    offered: &'static [CpuFeature],
}

fn hosts() -> Vec<TestHost> {
    let case = |name, host, offered: &'static [CpuFeature]| TestHost { name, host, offered };
    let older =
        |ebx, ecx, xcr0| [(7, 0, [0, ebx, ecx, 0xac00_0400]), (0xd, 0, [xcr0, 0xa88, 0xa88, 0])];
    let genoa = [
        (0x8000_0008, 0, [0x3934, 0, 0x703f, 0]),
        (0x8000_0022, 0, [1, 6, 0, 0]),
        (0x8000_0026, 0, [1, 2, 0x100, 0x2b]),
    ];
    vec![
        case("Skylake", intel(0x50654, &older(0xd19f_6ffb, 0xc, 0x2ff)), &[Nested, Pmu]),
        case("Ice Lake", intel(0x606a6, &older(0xf1bf_27eb, 0x40_5f4e, 0x2e7)), &[Nested, Pmu]),
        case("Sapphire Rapids on Linux 6.1", sapphire_rapids(0x202e7), &[Nested, Pmu, Waitpkg]),
        case("Sapphire Rapids on Linux 6.12", sapphire_rapids(0x2e7), &[Nested, Pmu, Waitpkg]),
        case("Sapphire Rapids with AMX permitted", sapphire_rapids(0x602e7), CpuFeature::VARIANTS),
        case("Rome", amd(0x83_0f10, &[(0x8000_0008, 0, [0x3030, 0, 0x703f, 0])]), &[Nested, Pmu]),
        case("Milan", amd(0xa0_0f11, &[(0x8000_0008, 0, [0x3030, 0, 0x603f, 0])]), &[Nested, Pmu]),
        case("Genoa", amd(0xa1_0f11, &genoa), &[Nested, Pmu]),
    ]
}

fn read(table: &[Leaf], function: u32, index: u32) -> [u32; 4] {
    find(table, function, index).map_or([0; 4], registers)
}

/// Whether a guest would find any trace of a feature.
fn shows(table: &[Leaf], feature: CpuFeature) -> bool {
    let bits =
        |function, register: usize, mask: u32| read(table, function, 0)[register] & mask != 0;
    let has_leaf = |function, index| read(table, function, index) != [0; 4];
    match feature {
        Nested => {
            bits(1, ECX, 1 << 5) || bits(0x8000_0001, ECX, 1 << 2) || has_leaf(0x8000_000a, 0)
        }
        Pmu => {
            has_leaf(0xa, 0)
                || bits(1, ECX, 1 << 15)
                || bits(0x8000_0001, ECX, 1 << 23)
                || has_leaf(0x8000_0022, 0)
        }
        Waitpkg => bits(7, ECX, 1 << 5),
        Amx => {
            bits(0xd, EAX, 3 << 17)
                || bits(7, EDX, 1 << 24)
                || has_leaf(0xd, 17)
                || has_leaf(0x1d, 1)
        }
    }
}

fn plain_table(host: &Host, id: u8, cpus: u8, wanted: &[CpuFeature]) -> Vec<Leaf> {
    table_for(host.common_table(wanted, &CpuTemplate::default()).unwrap(), id, cpus, false)
}

#[test]
fn an_optional_feature_shows_only_if_it_is_wanted_and_offered_whole() {
    for TestHost { name, host, offered } in hosts() {
        for wanted in [&[][..], &[Nested], &[Pmu], &[Waitpkg], &[Amx], CpuFeature::VARIANTS] {
            let table = plain_table(&host, 0, 1, wanted);
            for &feature in CpuFeature::VARIANTS {
                assert_eq!(host.offers(feature), offered.contains(&feature), "{name}: {feature:?}");
                let expected = wanted.contains(&feature) && offered.contains(&feature);
                assert_eq!(shows(&table, feature), expected, "{name}: {feature:?} of {wanted:?}");
            }
            assert!(
                [0, 3].contains(&(read(&table, 0xd, 0)[EAX] >> 17 & 3)),
                "{name}: XSETBV would fault"
            );
        }
    }
}

#[test]
fn ordinary_features_pass_and_empty_leaves_come_from_the_host() {
    for TestHost { name, host, .. } in hosts() {
        let table = plain_table(&host, 0, 1, &[]);
        let is_kept = |function, register: usize, mask: u32| {
            read(&table, function, 0)[register] & mask
                == read(&host.supported, function, 0)[register] & mask
        };
        // The signature; AVX, XSAVE, AES and x2APIC; AVX2 and AVX-512; their state in XCR0.
        assert!(is_kept(1, EAX, !0) && is_kept(1, ECX, 0x1620_0000), "{name}");
        assert!(is_kept(7, EBX, !0) && is_kept(0xd, EAX, 0xffff), "{name}");
        assert_eq!(read(&table, 1, 0)[ECX] & 0x8100_0000, 0x8100_0000, "{name}");
        assert!(HOST_LEAVES.into_iter().all(|leaf| read(&table, leaf, 0) == [leaf; 4]), "{name}");
    }
}

#[test]
fn the_topology_is_the_guests_and_not_the_hosts() {
    for TestHost { name, host, .. } in hosts() {
        let table = plain_table(&host, 2, 3, &[]);
        assert_eq!(
            [0, 1].map(|level| read(&table, 0xb, level)),
            [[0, 1, 0x100, 2], [2, 3, 0x201, 2]],
            "{name}"
        );
        let sharers =
            |function| [0, 3].map(|cache| (read(&table, function, cache)[EAX] >> 14 & 0xfff) + 1);
        if find(&table, 4, 0).is_some() {
            assert_eq!((read(&table, 1, 0)[EBX], sharers(4)), (0x0204_0800, [1, 4]), "{name}");
        } else {
            assert_eq!(
                (read(&table, 1, 0)[EBX], sharers(0x8000_001d)),
                (0x0203_0800, [1, 3]),
                "{name}"
            );
            assert_eq!(read(&table, 0x8000_0008, 0)[ECX], 0x2002, "{name}");
            assert_eq!(
                [0x8000_001e, 0x8000_0026].map(|leaf| read(&table, leaf, 0)),
                [[2, 2, 0, 0], [0; 4]]
            );
        }
    }
}

#[test]
fn the_address_width_is_what_nested_paging_can_reach() {
    let width = |eax| host(&[&[(0x8000_0008, 0, [eax, 0, 0, 0])]]).address_bits();
    assert_eq!([width(0x302e), width(0x30_3934), host(&[]).address_bits()], [46, 48, 36]);
}

#[test]
fn a_snapshot_is_refused_for_a_missing_feature_in_the_newer_leaves_too() {
    for (function, index, register) in [
        (7, 1, EDX),
        (7, 2, EDX),
        (0x8000_0007, 0, EDX),
        (0x8000_0008, 0, EBX),
        (0x8000_0021, 0, EAX),
    ] {
        let mut values = [0; 4];
        values[register] = 1 << 8;
        let with_feature = leaves(&[(function, index, values)]);
        let error = compatibility::check(&with_feature, &[]).unwrap_err().to_string();
        assert!(error.contains(&format!("leaf {function:#x}, subleaf {index}")), "{error}");
        compatibility::check(&[], &with_feature).unwrap();
    }
}
