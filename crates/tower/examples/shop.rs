//! An axum service with a guard on its API and another on its database calls.
//!
//! ```sh
//! cargo run -p seawall-tower --example shop
//! curl -i 127.0.0.1:3000/items/7
//! curl -i -X POST 127.0.0.1:3000/orders/7
//! ```

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{ConnectInfo, Path, Request, State};
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use seawall_tower::{Cache, Call, Error, Guard, Priority, Quota, RateLimit, protect};
use tokio::sync::Mutex;

/// A mock database that runs one query at a time, with a latency of 5 ms.
struct Database(Mutex<HashMap<u32, u32>>);

impl Database {
    /// Decrements the stock of `item_id` by up to `quantity`, and returns the previous stock.
    async fn decrement_stock(&self, item_id: u32, quantity: u32) -> io::Result<Option<u32>> {
        let mut rows = self.0.lock().await;
        tokio::time::sleep(Duration::from_millis(5)).await;
        let Some(stock) = rows.get_mut(&item_id) else { return Ok(None) };
        let previous_stock = *stock;
        *stock = previous_stock.saturating_sub(quantity);
        Ok(Some(previous_stock))
    }
}

struct Shop {
    database: Database,
    guard: Guard,
    stock: Cache<u32>,
}

async fn get_item(State(shop): State<Arc<Shop>>, Path(id): Path<u32>) -> Response {
    let load = || shop.guard.retry(|| shop.database.decrement_stock(id, 0));
    match shop.stock.get_or_load(id.to_le_bytes(), load).await {
        Ok(Some(stock)) => format!("{stock} in stock\n").into_response(),
        Ok(None) => StatusCode::NOT_FOUND.into_response(),
        Err(error) => to_error_response(&error),
    }
}

async fn create_order(State(shop): State<Arc<Shop>>, Path(id): Path<u32>) -> Response {
    // A write is not retried, because it may have been applied even if it timed out.
    let call = Call::new().priority(Priority::Critical);
    let previous_stock = shop.guard.call_as(call, shop.database.decrement_stock(id, 1)).await;
    shop.stock.evict(id.to_le_bytes()).await;
    match previous_stock {
        Ok(Some(0)) => StatusCode::CONFLICT.into_response(),
        Ok(Some(_)) => StatusCode::CREATED.into_response(),
        Ok(None) => StatusCode::NOT_FOUND.into_response(),
        Err(error) => to_error_response(&error),
    }
}

fn to_error_response(error: &Error<io::Error>) -> Response {
    match error {
        Error::Refused(refused) => refused.to_response(),
        Error::Failed(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

/// Prioritizes orders over reads, and rate-limits each client address separately.
fn classify_request(request: &Request) -> Call<'_> {
    let peer = request.extensions().get::<ConnectInfo<SocketAddr>>();
    let address = peer.map(|peer| peer.ip().to_string()).unwrap_or_default();
    let is_order = request.method() == Method::POST;
    Call::new()
        .priority(if is_order { Priority::Critical } else { Priority::Normal })
        .caller(address.into_bytes())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> io::Result<()> {
    let shop = Shop {
        database: Database(Mutex::new((1..=100).map(|item_id| (item_id, 10)).collect())),
        guard: protect("database").deadline(Duration::from_secs(2)).build(),
        stock: Cache::builder("stock", Duration::from_secs(30)).build(),
    };
    let limit = RateLimit::new(Quota::token_bucket(100, Duration::from_secs(1), 200));
    let api = protect("api").rate_limit_per_caller(limit).build();
    let app = Router::new()
        .route("/items/{id}", get(get_item))
        .route("/orders/{id}", post(create_order))
        .layer(api.server_layer().classify(classify_request))
        // Outside the layer, so that the liveness probe does not fail under overload.
        .route("/livez", get(|| async { "ok\n" }))
        .with_state(Arc::new(shop));

    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:3000".into());
    let listener = tokio::net::TcpListener::bind(address).await?;
    println!("listening on http://{}", listener.local_addr()?);
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await
}
