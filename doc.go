// Package leaselock provides locks on Kubernetes Leases.
//
// # Guarantees
//
// A key has one exclusive hold, or shares up to their limit, among goroutines and processes alike. Every grant
// is one conditional write: the caller's own, or that of a releasing holder, which tests the caller's entry in
// the queue. So a stale read or a broken watch can delay a lock but never give it to two. If renewals fail, the
// holder's context ends with the cause [ErrLost] before anyone else can take its place. Each acquisition has a
// higher fencing token than the last.
//
// # Limits
//
//   - A lock does not refresh a cache. Inside one, read through [Guard].
//   - A process that is paused can act after its hold has ended. Only a resource that checks [Lock.Token] is
//     safe from that.
//   - A dead holder keeps others out for its TTL. So may a waiter that dies within a second of arriving, since
//     it can be handed the lock.
//   - Deleting or force-releasing a held Lease lets another in before the holder's next renewal tells it.
//   - Tokens start again if etcd is restored with no revision bump or objects move to a new store, and on a
//     fake client after a delete.
//   - Clocks must run at about the same rate. They need not show the same time.
//
// # What to use
//
// A [Lock] is held by running code, through a context, and is renewed in the background. [Do] wraps it around
// a critical section, and [All] joins several. In a reconciler, [TryDo] and a [Waitlist] wait for it without
// blocking a worker. A Claim, from [Client.Claim], is held by a name, across reconciles and restarts, with no
// goroutine. A [Registry] keeps names unique for an admission webhook. A [LabelLease] is a weaker lease for a
// resource that has only labels to keep one in.
//
// All of them work unchanged on controller-runtime's and client-go's fake clients, and inside testing/synctest.
// Package leaselocktest adds a stricter store, and ways to make a lock busy, lost or out of reach.
package leaselock
