// Package leaselock provides locks on Kubernetes Leases.
//
//	locks, err := leaselock.NewForConfig(cfg)
//	if err != nil {
//		return err
//	}
//	pool, err := locks.NewLock(types.NamespacedName{Namespace: "default", Name: "ipam"})
//	if err != nil {
//		return err
//	}
//	return leaselock.Do(ctx, pool, func(ctx context.Context) error {
//		return allocate(ctx) // This ctx ends if the lock is lost.
//	})
//
// Make one [Client] with [NewForConfig], and share it. [New] and [NewForClientset] are for tests on fake clients,
// and for programs that have no rest.Config. Package leaselocktest gives a unit test a Client that needs no server.
// The role needs the verbs get, create, patch and watch on leases.coordination.k8s.io.
//
// # What to use
//
// A [Lock] is held by running code, and is renewed in the background. One acquisition of it is a hold, which
// travels in a context. [Do] wraps a Lock around a critical section, and [All] joins several Locks.
// [Client.NewSemaphore] and [Client.NewReadLock] admit several holders. [WithBatching] makes a busy Lock cheap.
//
// In a controller, use [TryDo] and a [Waitlist], so that no worker blocks. Read through [Guard], since a lock does
// not refresh a cache. Call [Client.Flush] after the manager has stopped.
//
// A Claim, from [Client.Claim], is held by a name, across reconciles and restarts. A [Registry] keeps names unique
// for an admission webhook. A [LabelLease] is a weaker lease, for a resource that has only labels to keep one in.
//
// # Guarantees
//
// A lock excludes goroutines and processes alike. Waiters stand in a queue, and are served in the order of their
// arrival. Every grant is one conditional write, so a stale read or a broken watch can delay a lock, but never give
// it to two. If renewals fail, the holder's context ends with the cause [ErrLost] before anyone else can enter.
// Each hold has a higher fencing token than the last.
//
// # Limits
//
//   - A paused process can act after its hold has ended. Only a resource that checks [Lock.Token] is safe from that.
//   - A dead holder keeps a waiter out for its TTL. So may a waiter that dies within a second of arriving. A process
//     that tries only once is refused for [WithMaxClockSkew] longer.
//   - If a held Lease is deleted or released by force, another can enter before the holder is told.
//   - Tokens start again if etcd is restored with no revision bump, or objects move to a new store. On a fake
//     client they start again after a delete.
//   - Clocks must run at about the same rate. They need not show the same time.
package leaselock
