//! The binary indexes that kmod's `modprobe` reads, such as `modules.dep.bin`. Each is a radix
//! tree with ASCII keys, and big-endian numbers.

const HEADER: [u32; 2] = [0xb007_f457, 0x0002_0001];
// A reference to a node is its offset, with a flag for each part that the node has.
const HAS_PREFIX: u32 = 1 << 31;
const HAS_VALUES: u32 = 1 << 30;
const HAS_CHILDREN: u32 = 1 << 29;
/// This also bounds the depth of the recursion.
const MAX_KEY_BYTES: usize = 512;

/// Encodes pairs of a key and a value. A key may be repeated. One that the format cannot hold is
/// left out.
pub fn encode(mut pairs: Vec<(String, String)>) -> anyhow::Result<Vec<u8>> {
    pairs.retain(|(key, _)| key.is_ascii() && key.len() <= MAX_KEY_BYTES);
    pairs.sort();
    let mut file = HEADER.map(u32::to_be_bytes).concat();
    let root_field = file.len()..file.len() + 4;
    file.resize(root_field.end, 0);
    let root = add_node(&mut file, &pairs, 0)?;
    file[root_field].copy_from_slice(&root.to_be_bytes());
    Ok(file)
}

/// Appends the node for `pairs`, after its children, and returns the reference to it. The keys are
/// sorted, and have their first `depth` bytes in common.
fn add_node(file: &mut Vec<u8>, pairs: &[(String, String)], depth: usize) -> anyhow::Result<u32> {
    let rest = |pair: Option<&(String, String)>| {
        pair.map_or(Vec::new(), |(key, _)| key.as_bytes()[depth..].to_vec())
    };
    let mut prefix = rest(pairs.first());
    prefix.truncate(prefix.iter().zip(rest(pairs.last())).take_while(|(a, b)| **a == *b).count());
    let end = depth + prefix.len();
    let (values, longer) = pairs.split_at(pairs.partition_point(|(key, _)| key.len() == end));
    let mut children = Vec::new();
    for group in longer.chunk_by(|(a, _), (b, _)| a.as_bytes()[end] == b.as_bytes()[end]) {
        children.push((group[0].0.as_bytes()[end], add_node(file, group, end + 1)?));
    }

    anyhow::ensure!(file.len() < 1 << 28, "an index of the modules is too large");
    let mut reference = u32::try_from(file.len())?;
    if !prefix.is_empty() {
        reference |= HAS_PREFIX;
        file.extend(prefix.iter().chain(b"\0"));
    }
    if let (Some(&(first, _)), Some(&(last, _))) = (children.first(), children.last()) {
        reference |= HAS_CHILDREN;
        file.extend([first, last]);
        for byte in first..=last {
            let child = children.iter().find(|(own, _)| *own == byte);
            file.extend(child.map_or(0, |&(_, child)| child).to_be_bytes());
        }
    }
    if !values.is_empty() {
        reference |= HAS_VALUES;
        file.extend(u32::try_from(values.len())?.to_be_bytes());
        for (priority, (_, value)) in (0_u32..).zip(values) {
            file.extend(priority.to_be_bytes());
            file.extend(value.bytes().chain([0]));
        }
    }
    Ok(reference)
}
