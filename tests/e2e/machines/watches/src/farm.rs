use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering};

static FED: AtomicU64 = AtomicU64::new(0);

struct Goat {
    name: String,
    weight: u32,
}

trait Eats {
    fn eat(&mut self, food: &str, grams: u32) -> u32;
}

impl Eats for Goat {
    #[inline(never)]
    fn eat(&mut self, food: &str, grams: u32) -> u32 {
        FED.fetch_add(black_box(food).len() as u64, Ordering::Relaxed);
        self.weight += grams; // gains
        black_box(self.weight)
    }
}

#[inline(never)]
fn share(hay: i64, goats: i64) -> i64 {
    black_box(hay) / black_box(goats)
}

#[inline(never)]
fn feed(sacks: &Vec<u32>, names: &[String], note: Option<&str>, shared: &std::sync::Arc<u64>) {
    black_box((sacks, names, note, shared));
}

fn main() {
    feed(&vec![1000, 2000], &["a".into(), "bb".into()], Some("now"), &77.into());
    let mut goat = Goat { name: "Zé".into(), weight: 100 };
    for (food, grams) in [("hay", 5), ("", 0), ("thistles", 12)] {
        black_box(&mut goat).eat(black_box(food), black_box(grams));
    }
    for goats in [4, 0, -3] {
        let shared = std::panic::catch_unwind(|| share(black_box(12), black_box(goats)));
        println!("{} {:?}", goat.name, shared.ok());
    }
}
