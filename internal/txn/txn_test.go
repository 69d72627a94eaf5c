package txn_test

import (
	"errors"
	"testing"
	"time"

	"github.com/leaselock/leaselock/internal/errs"
	"github.com/leaselock/leaselock/internal/memstore"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/testing/memlease"
	"github.com/leaselock/leaselock/internal/txn"
)

func take(holder string) txn.Decision {
	return func(v txn.View, _ txn.Facts) (*record.Write, error) {
		if !v.Free() {
			return nil, errs.ErrHeld
		}
		return v.Take(record.Hold{Kind: record.Lock, Holder: holder, TTL: time.Minute})
	}
}

func TestARunThatLosesARaceDecidesAgainOnARead(t *testing.T) {
	leases := &memstore.Store{}
	a, b := memlease.New(leases, "pool"), memlease.New(leases, "pool")
	absent, err := b.Read(t.Context())
	if _, takeErr := a.Run(t.Context(), txn.Brief(), txn.View{}, take("a_1")); err != nil || takeErr != nil {
		t.Fatal(err, takeErr)
	}
	res, err := b.Run(t.Context(), txn.Brief(), absent, take("b_1"))
	if !errors.Is(err, errs.ErrHeld) || res.Races != 1 || res.Unsure || res.Source != txn.Observed {
		t.Fatalf("got %v after %+v", err, res.Facts)
	}
}

func TestNoAnswerRestsOnMemory(t *testing.T) {
	leases := &memstore.Store{}
	a := memlease.New(leases, "pool")
	if _, err := a.Run(t.Context(), txn.Brief(), txn.View{}, take("a_1")); err != nil {
		t.Fatal(err)
	}
	if err := leases.Delete(a.Key, nil); err != nil || a.Recall().Holder() != "a_1" {
		t.Fatalf("got %v, and it remembers %q", err, a.Recall().Holder())
	}
	if res, err := a.Run(t.Context(), txn.Brief(), a.Recall(), take("a_2")); err != nil || res.Holder() != "a_2" {
		t.Fatalf("got the holder %q and %v", res.Holder(), err)
	}
}
