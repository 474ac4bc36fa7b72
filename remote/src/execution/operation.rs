//! Follows an action until it has ended, and cancels it if it is left before that.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use bazel_remote_apis::google::longrunning::operations_client::OperationsClient;
use bazel_remote_apis::google::longrunning::{CancelOperationRequest, Operation, operation};
use prost::Message;
use tokio::sync::SetOnce;
use tonic::{Code, Status, Streaming};

use store_core::CancellationToken;

use super::api::execution_client::ExecutionClient;
use super::api::{
    Digest, ExecuteOperationMetadata, ExecuteRequest, ExecuteResponse, WaitExecutionRequest,
};
use super::connection::{Connection, RUNTIME, Service, wait};
use super::logs::Logs;
use super::{Attempts, Setback};
use crate::held;

/// For the answers to cancellations.
const FAREWELL: Duration = Duration::from_secs(3);
/// A stream of updates that has lasted so long shows that the cluster is up.
const LONG_WAIT: Duration = Duration::from_secs(3);

static OPEN: Mutex<BTreeMap<u64, (Service, String)>> = Mutex::new(BTreeMap::new());

/// An operation that is cancelled when this is dropped, unless it has ended.
pub(super) struct Open {
    number: u64,
    name: String,
}

/// For a program about to exit.
pub fn cancel_all() {
    cancel(std::mem::take(&mut *held(&OPEN)).into_values());
}

impl Connection {
    /// Goes on with the operation of an earlier attempt, if there is one.
    pub(super) fn operate(
        &self,
        action: &Digest,
        attempts: &mut Attempts,
        logs: &Logs<'_>,
        cancelled: &CancellationToken,
    ) -> Result<ExecuteResponse, Setback> {
        let streams = [SetOnce::<String>::new(), SetOnce::new()];
        let follow = async |index: usize| {
            logs.follow(index, self, streams[index].wait().await.clone()).await
        };
        wait(cancelled, async {
            tokio::select! {
                result = self.watch(action, attempts, logs, &streams) => Ok(result?),
                _ = async { tokio::join!(follow(0), follow(1), std::future::pending::<()>()) } => unreachable!(),
            }
        })
    }

    async fn watch(
        &self,
        action: &Digest,
        attempts: &mut Attempts,
        logs: &Logs<'_>,
        streams: &[SetOnce<String>; 2],
    ) -> Result<ExecuteResponse, Status> {
        let mut client =
            ExecutionClient::new(self.service.clone()).max_decoding_message_size(64 << 20);
        let is_resumed = attempts.operation.is_some();
        let updates = match &attempts.operation {
            Some(Open { name, .. }) => {
                client.wait_execution(WaitExecutionRequest { name: name.clone() }).await
            }
            None => {
                logs.restart();
                let (instance_name, action_digest) = (self.instance.clone(), Some(action.clone()));
                let skip_cache_lookup = !attempts.may_recall;
                client
                    .execute(ExecuteRequest {
                        instance_name,
                        skip_cache_lookup,
                        action_digest,
                        ..Default::default()
                    })
                    .await
            }
        };
        let result = async { self.read(updates?.into_inner(), attempts, streams).await }.await;
        result.map_err(|status| match status.code() {
            // It has forgotten the operation, or cannot be asked about it.
            Code::NotFound | Code::Unimplemented if is_resumed => {
                attempts.operation.take().into_iter().for_each(Open::end);
                Status::unavailable("it has lost the action")
            }
            _ => status,
        })
    }

    async fn read(
        &self,
        mut updates: Streaming<Operation>,
        attempts: &mut Attempts,
        streams: &[SetOnce<String>; 2],
    ) -> Result<ExecuteResponse, Status> {
        let began = Instant::now();
        loop {
            let update = updates.message().await;
            // A proxy may cut a long wait short, which is no sign of an outage.
            if began.elapsed() > LONG_WAIT {
                attempts.heard = Instant::now();
            }
            let update = update?
                .ok_or_else(|| Status::unavailable("it has stopped telling of the action"))?;
            attempts.runs += u32::from(attempts.operation.is_none());
            if update.done {
                attempts.operation.take().into_iter().for_each(Open::end);
                return match update.result {
                    Some(operation::Result::Response(any)) => {
                        ExecuteResponse::decode(&any.value[..])
                            .map_err(|it| Status::internal(it.to_string()))
                    }
                    Some(operation::Result::Error(it)) => {
                        Err(Status::new(it.code.into(), it.message))
                    }
                    None => Err(Status::internal("an action has ended with no answer")),
                };
            }
            if !update.name.is_empty() {
                attempts
                    .operation
                    .get_or_insert_with(|| Open::new(self.service.clone(), update.name));
            }
            let metadata = update
                .metadata
                .and_then(|any| ExecuteOperationMetadata::decode(&any.value[..]).ok());
            let names =
                metadata.into_iter().flat_map(|it| [it.stdout_stream_name, it.stderr_stream_name]);
            streams
                .iter()
                .zip(names)
                .filter(|(_, name)| !name.is_empty())
                .for_each(|(it, name)| _ = it.set(name));
        }
    }
}

impl Open {
    fn new(service: Service, name: String) -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        held(&OPEN).insert(number, (service, name.clone()));
        Self { number, name }
    }

    fn end(self) {
        held(&OPEN).remove(&self.number);
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        let open = held(&OPEN).remove(&self.number);
        cancel(open);
    }
}

/// A server need not offer that, and then sees only that nobody listens.
fn cancel(operations: impl IntoIterator<Item = (Service, String)>) {
    let calls = operations.into_iter().map(|(service, name)| {
        RUNTIME.spawn(async {
            let mut client = OperationsClient::new(service);
            let _ = tokio::time::timeout(
                FAREWELL,
                client.cancel_operation(CancelOperationRequest { name }),
            )
            .await;
        })
    });
    Vec::from_iter(calls).into_iter().for_each(|call| drop(RUNTIME.block_on(call)));
}
