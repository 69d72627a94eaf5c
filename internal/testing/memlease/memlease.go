// Package memlease gives the tests of the engine's packages a Lease in memory.
package memlease

import (
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/leaselock/leaselock/internal/acquire"
	"github.com/leaselock/leaselock/internal/errs"
	"github.com/leaselock/leaselock/internal/memstore"
	"github.com/leaselock/leaselock/internal/observe"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/store"
	"github.com/leaselock/leaselock/internal/txn"
)

// New returns a new Client's way to the Lease with this name.
func New(leases *memstore.Store, name string) txn.Lease {
	return txn.Lease{
		Store: store.New(backend{leases}), Memory: txn.NewMemory(),
		Key: types.NamespacedName{Namespace: "default", Name: name},
	}
}

// Request returns a request for an exclusive hold of lease.
func Request(lease txn.Lease, lines *acquire.Lines, identity string) *acquire.Request {
	return &acquire.Request{
		Lines: lines, Lease: lease, Observer: observe.Observer{Key: lease.Key},
		Terms: acquire.Terms{Identity: identity, TTL: 15 * time.Second, KeepAlive: true},
		Refuse: func(_ types.NamespacedName, b record.Blocker) error {
			return fmt.Errorf("%w: %s", errs.ErrHeld, b.Name)
		},
	}
}
