//! Lists.

use hashbrown::HashMap;

use crate::error::{Result, bail};
use crate::runtime::Machine;
use crate::symbol::Sym;
use crate::value::{Attr, Buffer, Builtin, List, Val, View};

pub(super) static BUILTINS: &[Builtin] = &[
    Builtin::new("length", "!", |m, args| Ok(Val::count(m.items(args[0])?.len()))),
    Builtin::new("head", "!", head),
    Builtin::new("tail", "!", tail),
    Builtin::new("elemAt", "!!", elem_at),
    Builtin::new("elem", "~!", elem),
    Builtin::new("map", "~!", map),
    Builtin::new("genList", "~!", gen_list),
    Builtin::new("filter", "~!", filter),
    Builtin::new("partition", "!!", partition),
    Builtin::new("all", "!!", |m, args| Ok((!some_gives(m, args, false)?).into())),
    Builtin::new("any", "!!", |m, args| Ok(some_gives(m, args, true)?.into())),
    Builtin::new("foldl'", "!~!", fold),
    Builtin::new("concatLists", "!", |m, args| concatenate(m, args[0], Ok)),
    Builtin::new("concatMap", "!!", concat_map),
    Builtin::new("sort", "~!", sort),
    Builtin::new("genericClosure", "!", generic_closure),
];

fn head(m: &Machine, args: &[Val]) -> Result<Val> {
    let Some(&first) = m.items(args[0])?.first() else {
        bail!("'head' was called on an empty list")
    };
    m.force(first)
}

fn tail(m: &Machine, args: &[Val]) -> Result<Val> {
    let [_, rest @ ..] = m.items(args[0])? else { bail!("'tail' was called on an empty list") };
    Ok(List::new(&m.heap, rest).into())
}

fn elem_at(m: &Machine, args: &[Val]) -> Result<Val> {
    let (items, index) = (m.items(args[0])?, m.int(args[1])?);
    match usize::try_from(index).ok().and_then(|index| items.get(index)) {
        Some(&item) => m.force(item),
        None => bail!("index {index} is out of range for a list of {}", items.len()),
    }
}

fn elem(m: &Machine, args: &[Val]) -> Result<Val> {
    for &item in m.items(args[1])? {
        if m.equal_members(args[0], item)? {
            return Ok(Val::TRUE);
        }
    }
    Ok(Val::FALSE)
}

fn map(m: &Machine, args: &[Val]) -> Result<Val> {
    let items = m.items(args[1])?;
    if items.is_empty() {
        return Ok(args[1]);
    }
    let function = m.function(args[0])?;
    let mut mapped = Buffer::with_capacity(&m.heap, items.len());
    for &item in items {
        mapped.push(Val::applied(&m.heap, function, item));
    }
    Ok(mapped.into_list().into())
}

fn gen_list(m: &Machine, args: &[Val]) -> Result<Val> {
    let length = m.int(args[1])?;
    let Ok(length) = usize::try_from(length) else {
        bail!("cannot make a list of {length} elements")
    };
    let (function, mut list) = (m.function(args[0])?, m.long_list(length)?);
    for index in 0..length {
        list.push(Val::applied(&m.heap, function, Val::count(index)));
    }
    Ok(list.into_list().into())
}

fn filter(m: &Machine, args: &[Val]) -> Result<Val> {
    let items = m.items(args[1])?;
    if items.is_empty() {
        return Ok(args[1]);
    }
    let function = m.function(args[0])?;
    let mut kept = Buffer::with_capacity(&m.heap, items.len());
    for &item in items {
        if m.bool(m.call(function, [item])?)? {
            kept.push(item);
        }
    }
    Ok(if kept.len() == items.len() { args[1] } else { kept.into_list().into() })
}

fn partition(m: &Machine, args: &[Val]) -> Result<Val> {
    let function = m.function(args[0])?;
    let (mut right, mut wrong) =
        (Buffer::with_capacity(&m.heap, 0), Buffer::with_capacity(&m.heap, 0));
    for &item in m.items(args[1])? {
        m.force(item)?;
        if m.bool(m.call(function, [item])?)? { right.push(item) } else { wrong.push(item) }
    }
    Ok(m.new_set(&[
        Attr::new(Sym::RIGHT, right.into_list()),
        Attr::new(Sym::WRONG, wrong.into_list()),
    ]))
}

#[inline(always)]
fn some_gives(m: &Machine, args: &[Val], answer: bool) -> Result<bool> {
    let function = m.function(args[0])?;
    for &item in m.items(args[1])? {
        if m.bool(m.call(function, [item])?)? == answer {
            return Ok(true);
        }
    }
    Ok(false)
}

fn fold(m: &Machine, args: &[Val]) -> Result<Val> {
    let (function, mut accumulator) = (m.function(args[0])?, args[1]);
    for &item in m.items(args[2])? {
        accumulator = m.call(function, [accumulator, item])?;
    }
    m.force(accumulator)
}

fn concat_map(m: &Machine, args: &[Val]) -> Result<Val> {
    let function = m.function(args[0])?;
    concatenate(m, args[1], |item| m.call(function, [item]))
}

#[inline(always)]
fn concatenate(m: &Machine, list: Val, to_list: impl Fn(Val) -> Result<Val>) -> Result<Val> {
    let items = m.items(list)?;
    let mut lists = Buffer::with_capacity(&m.heap, items.len());
    for &item in items {
        lists.push(m.list(to_list(item)?)?);
    }
    m.concatenate(&lists)
}

fn sort(m: &Machine, args: &[Val]) -> Result<Val> {
    let items = m.items(args[1])?;
    if items.is_empty() {
        return Ok(args[1]);
    }
    let function = m.function(args[0])?;
    let (mut sorted, mut spare) = (Vec::with_capacity(items.len()), Vec::new());
    for &item in items {
        // Going through a thunk would cost each comparison a read from anywhere in the heap. Other
        // types keep theirs, since equality and printing can tell a member by its identity.
        let value = m.force(item)?;
        sorted.push(if value.is_immediate() || value.as_str().is_some() { value } else { item });
    }
    if function.as_builtin().is_some_and(|builtin| builtin.name == "lessThan") {
        merge_sort(&mut sorted, &mut spare, &|a, b| m.less(m.force(a)?, m.force(b)?))?;
    } else {
        merge_sort(&mut sorted, &mut spare, &|a, b| m.bool(m.call(function, [a, b])?))?;
    }
    Ok(List::new(&m.heap, &sorted).into())
}

/// A stable sort. Unlike the standard one, it accepts a comparison that fails or is inconsistent.
fn merge_sort(
    items: &mut [Val],
    spare: &mut Vec<Val>,
    before: &impl Fn(Val, Val) -> Result<bool>,
) -> Result<()> {
    if items.len() < 2 {
        return Ok(());
    }
    let middle = items.len() / 2;
    merge_sort(&mut items[..middle], spare, before)?;
    merge_sort(&mut items[middle..], spare, before)?;
    spare.clear();
    spare.extend_from_slice(&items[..middle]);
    let (mut right, mut next) = (middle, 0);
    for &left in spare.iter() {
        while right < items.len() && before(items[right], left)? {
            items[next] = items[right];
            (right, next) = (right + 1, next + 1);
        }
        items[next] = left;
        next += 1;
    }
    Ok(())
}

fn generic_closure(m: &Machine, args: &[Val]) -> Result<Val> {
    let set = m.attrs(args[0])?;
    let start = m.list(m.required(set, m.intern("startSet"))?)?;
    if start.items().is_empty() {
        return Ok(start.into());
    }
    let operator = m.function(m.required(set, m.intern("operator"))?)?;
    // Every key in `seen` belongs to a member of `found`, where the collector sees it.
    let mut seen: HashMap<Digest, Vec<Val>> = HashMap::new();
    let (mut found, mut level) = (Buffer::with_capacity(&m.heap, 0), start);
    let mut first_key = None;
    while !level.items().is_empty() {
        let mut next = Buffer::with_capacity(&m.heap, 0);
        for &member in level.items() {
            let key = m.force(m.required(m.attrs(member)?, Sym::KEY)?)?;
            // Keys must have an order, though a table finds them here.
            if let Some(first) = first_key {
                m.less(key, first)?;
            }
            first_key.get_or_insert(key);
            let alike = seen.entry(Digest::of(m, key)?).or_default();
            if alike.iter().try_fold(false, |same, &other| Ok(same || m.equal(key, other)?))? {
                continue;
            }
            alike.push(key);
            found.push(member);
            for &successor in m.items(m.call(operator, [member])?)? {
                m.force(successor)?;
                next.push(successor);
            }
        }
        level = next.into_list();
    }
    Ok(found.into_list().into())
}

/// What equal keys have in common.
#[derive(PartialEq, Eq, Hash)]
enum Digest {
    Number(u64),
    Text(&'static [u8]),
    List(Vec<Digest>),
    Other,
}

impl Digest {
    fn of(m: &Machine, key: Val) -> Result<Self> {
        m.stack.check()?;
        Ok(match m.force(key)?.view() {
            View::Int(number) => Self::Number((number as f64).to_bits()),
            // Adding zero turns -0 into 0.
            View::Float(number) => Self::Number((number + 0.0).to_bits()),
            View::Str(text) | View::Path(text) => Self::Text(text.bytes()),
            View::List(list) => Self::List(
                list.items().iter().map(|&item| Self::of(m, item)).collect::<Result<_>>()?,
            ),
            _ => Self::Other,
        })
    }
}
