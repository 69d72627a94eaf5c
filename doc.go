// Package leaselock provides locks on Kubernetes Leases.
//
// # Guarantees
//
// A key has one hold at a time, among goroutines and processes alike. Every grant is the caller's own
// successful conditional write, so a stale read or a broken watch can delay a lock but never give it to two.
// If renewals fail, the holder's context ends with the cause [ErrLost] before anyone else can take the Lease.
// Each acquisition has a higher fencing [Token] than the last.
//
// # Limits
//
//   - A process that is paused can act after its hold has ended. Only a resource that checks the token is safe
//     from that.
//   - Deleting or force-releasing a held Lease lets another in before the holder's next renewal tells it.
//   - Tokens start again after an etcd restore with no revision bump, and on a fake client after a delete.
//   - Clocks must run at about the same rate. [New] and [NewForClientset] also assume that the local clock is
//     within [WithMaxClockSkew] of the API server's; [NewForConfig] does not.
//
// # What to use
//
// A [Lock] is held by running code, through a context, and is renewed in the background. [Do] wraps it around
// a critical section. A Claim, from [Client.Claim], is held by a name, across reconciles and restarts, with no
// goroutine. A [Registry] keeps names unique for an admission webhook. A [LabelLease] is a weaker lease for a
// resource that has only labels to keep one in.
//
// All of them work unchanged on controller-runtime's and client-go's fake clients, and inside testing/synctest.
package leaselock
