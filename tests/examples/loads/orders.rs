//! The orders that a load takes on its input, one to a line. The loads in C and Python take them too.
//!
//! | Order | Work | Answer |
//! |---|---|---|
//! | `cycles WINDOW EACH` | `WINDOW` clients at once make `EACH` cycles each | Cycles a second |
//! | `hold COUNT` | That many connections are opened, and stay | `held` |

use std::io;
use std::process;
use std::time::Duration;

pub(crate) trait Load {
    /// Gives how long the cycles took.
    fn cycles(&mut self, window: usize, each: usize) -> Duration;
    fn hold(&mut self, count: usize);
}

/// Ends the process once its input ends.
pub(crate) fn obey(mut load: impl Load) -> ! {
    let number = |text: &str| text.parse().unwrap();
    for line in io::stdin().lines().map(Result::unwrap) {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["cycles", window, each] => {
                let (window, each) = (number(window), number(each));
                println!("{}", (window * each) as f64 / load.cycles(window, each).as_secs_f64());
            }
            ["hold", count] => {
                load.hold(number(count));
                println!("held");
            }
            _ => panic!("there is no order {line:?}"),
        }
    }
    process::exit(0)
}
