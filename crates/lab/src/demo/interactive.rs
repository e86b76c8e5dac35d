//! Interactive demo: three upstream instances under constant load, with faults on demand.

use std::cell::Cell;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio::time::{Instant, MissedTickBehavior, interval};

use super::visitors::Visitors;
use super::{BASELINE_RATE, DemoUpstream, SURGE_RATE};

const FAULT_DURATION: Duration = Duration::from_secs(20);
const SEND_INTERVAL: Duration = Duration::from_millis(5);
const SCRAPER_ADDRESS: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 66);
/// In requests per second. It is twice the capacity of the three instances.
const SCRAPER_RATE: u32 = 2400;

/// Three demo upstreams and a load generator, controlled by dashboard buttons.
pub struct InteractiveDemo {
    /// Listen address of each upstream instance.
    pub addresses: [SocketAddr; 3],
    upstreams: Vec<DemoUpstream>,
    service_time: Rc<Cell<Duration>>,
}

impl InteractiveDemo {
    /// Label of each fault's dashboard button.
    pub const BUTTON_LABELS: [&str; 4] =
        ["Send a 15× surge", "Kill an instance", "Slow the database", "Start a scraper"];

    /// Starts the upstream instances on ephemeral loopback ports.
    pub fn start() -> io::Result<Self> {
        let service_time = Rc::new(Cell::new(DemoUpstream::SERVICE_TIME));
        let start_upstream =
            || DemoUpstream::start_at((Ipv4Addr::LOCALHOST, 0).into(), service_time.clone());
        let upstreams = [start_upstream()?, start_upstream()?, start_upstream()?];
        let addresses = upstreams.each_ref().map(|upstream| upstream.address);
        Ok(Self { addresses, upstreams: upstreams.into(), service_time })
    }

    /// Sends requests to `gateway_address` until the future is dropped. Each button index received
    /// from `button_presses` activates a fault, which expires automatically.
    pub async fn run(
        mut self,
        gateway_address: SocketAddr,
        mut button_presses: mpsc::Receiver<usize>,
    ) -> io::Result<()> {
        let visitors = Visitors::new(gateway_address);
        let mut ticker = interval(SEND_INTERVAL);
        ticker.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let mut fault_deadlines = [Instant::now(); Self::BUTTON_LABELS.len()];
        loop {
            let now = ticker.tick().await;
            while let Ok(button_index) = button_presses.try_recv() {
                fault_deadlines[button_index] = now + FAULT_DURATION;
            }
            let [is_surge, is_killed, is_slow, is_scraping] =
                fault_deadlines.map(|deadline| now < deadline);
            self.service_time.set(DemoUpstream::SERVICE_TIME * if is_slow { 8 } else { 1 });
            match (is_killed, self.addresses.get(self.upstreams.len())) {
                (true, None) => drop(self.upstreams.pop()),
                (false, Some(&stopped_address)) => {
                    self.upstreams
                        .push(DemoUpstream::start_at(stopped_address, self.service_time.clone())?);
                }
                _ => {}
            }
            let rate = if is_surge { SURGE_RATE } else { BASELINE_RATE };
            for _ in 0..draw_request_count(rate) {
                spawn_local(visitors.clone().send_next_request(now));
            }
            for _ in 0..draw_request_count(if is_scraping { SCRAPER_RATE } else { 0 }) {
                let visitors = visitors.clone();
                let path = format!("/products/{}", fastrand::u16(..));
                spawn_local(
                    async move { visitors.send_request(SCRAPER_ADDRESS, &path, now).await },
                );
            }
        }
    }
}

/// Returns the number of requests in one `SEND_INTERVAL`. Stochastic rounding preserves `rate`.
fn draw_request_count(rate: u32) -> u32 {
    (f64::from(rate) * SEND_INTERVAL.as_secs_f64() + fastrand::f64()) as u32
}
