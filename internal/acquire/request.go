// Package acquire gets a Lease for a Client: a caller first comes to the front of its Client's line, and then
// contends at the server. The result is a Tenure, which code can then enter.
package acquire

import (
	"cmp"
	"context"
	"reflect"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/leaselock/leaselock/internal/chance"
	"github.com/leaselock/leaselock/internal/errs"
	"github.com/leaselock/leaselock/internal/observe"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/txn"
)

// maxTurnTTL is the most that a crash costs others while a turn is kept, whatever TTL was asked for.
const maxTurnTTL = 15 * time.Second

// An ID names a Lease as one Client knows it.
type ID struct {
	Lines *Lines
	Key   types.NamespacedName
}

// CompareKeys gives the order in which several Leases are taken, so that no two callers wait for each other.
func CompareKeys(a, b types.NamespacedName) int {
	return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
}

// A Request is all that getting a Lease needs.
type Request struct {
	Terms
	Lines    *Lines
	Lease    txn.Lease
	Observer observe.Observer
	Refuse   errs.Refuser
}

// Terms is how a Lease is to be held.
type Terms struct {
	Identity        string
	TTL             time.Duration
	Limit           int
	Reason          string
	Meta            record.Meta
	KeepAlive       bool
	DeleteOnRelease bool
	Batch           time.Duration // how long further holds may begin in one Tenure; zero for none
}

// ID returns the ID of the Lease that r asks for.
func (r *Request) ID() ID { return ID{Lines: r.Lines, Key: r.Lease.Key} }

func (t Terms) equal(other Terms) bool { return reflect.DeepEqual(t, other) }

// forTurn returns the terms on which the Lease is kept for a caller who has yet to come.
func (t Terms) forTurn() Terms {
	t.TTL = min(t.TTL, maxTurnTTL)
	t.KeepAlive = true
	return t
}

// newHold returns a hold on these terms, under a holder that has never been used.
func (t Terms) newHold(ctx context.Context) record.Hold {
	nonce := chance.From(ctx).Nonce()
	return record.Hold{
		Kind: record.Lock, Holder: record.LockHolder(t.Identity, nonce), Nonce: nonce,
		TTL: t.TTL, Limit: t.Limit, Reason: t.Reason, Meta: t.Meta,
	}
}

// An Arrival orders callers. The lowest came first.
type Arrival uint64

var arrivals atomic.Uint64

// Arrive returns an Arrival that is later than all before it.
func Arrive() Arrival { return Arrival(arrivals.Add(1)) }
