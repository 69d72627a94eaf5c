package session_test

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/leaselock/leaselock/internal/errs"
	"github.com/leaselock/leaselock/internal/memstore"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/session"
	"github.com/leaselock/leaselock/internal/testing/memlease"
	"github.com/leaselock/leaselock/internal/txn"
)

var hold = record.Hold{Kind: record.Lock, Holder: "a_1", TTL: 15 * time.Second}

// granted runs test on a Session that has just begun, in virtual time.
func granted(t *testing.T, keepAlive bool, test func(*testing.T, *session.Session)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		lease := memlease.New(&memstore.Store{}, "pool")
		res, err := lease.Run(t.Context(), txn.Brief(), txn.View{},
			func(v txn.View, _ txn.Facts) (*record.Write, error) {
				return v.Take(hold)
			})
		if err != nil {
			t.Fatal(err)
		}
		s := session.New(t.Context(), session.Config{Lease: lease, Hold: hold, KeepAlive: keepAlive}, res.View)
		s.Start()
		defer s.Stop()
		test(t, s)
	})
}

func occupant(maxHold time.Duration, losses chan<- error) session.Occupant {
	return session.Occupant{MaxHold: maxHold, OnFault: func(error) {}, OnLost: func(why error) { losses <- why }}
}

func TestASessionOutlivesItsStays(t *testing.T) {
	granted(t, true, func(t *testing.T, s *session.Session) {
		losses := make(chan error, 2)
		first := s.Enter(occupant(time.Second, losses))
		if err := first.Leave(); err != nil {
			t.Fatal(err)
		}
		time.Sleep(time.Minute)
		second, start := s.Enter(occupant(2*time.Second, losses)), time.Now()
		if why := <-losses; !errors.Is(why, errs.ErrOverdue) || time.Since(start) != 2*time.Second {
			t.Fatalf("lost after %v by %v, want the second stay's limit", time.Since(start), why)
		}
		if !errors.Is(first.Err(), session.ErrStopped) || !errors.Is(second.Leave(), errs.ErrOverdue) {
			t.Fatalf("the stays ended with %v and %v", first.Err(), second.Err())
		}
	})
}

func TestEnteringDoesNotExtendTheValidity(t *testing.T) {
	granted(t, false, func(t *testing.T, s *session.Session) {
		losses, start := make(chan error, 1), time.Now()
		time.Sleep(9 * time.Second)
		s.Enter(occupant(0, losses))
		if why := <-losses; !errors.Is(why, session.ErrNotRenewed) || time.Since(start) != hold.Validity() {
			t.Fatalf("lost after %v by %v", time.Since(start), why)
		}
	})
}

func TestAReleaseHandsOverLocally(t *testing.T) {
	granted(t, true, func(t *testing.T, s *session.Session) {
		next := record.Hold{Kind: record.Lock, Holder: "a_2", TTL: time.Minute}
		s.Stop()
		if res, err := s.Release(t.Context(), session.Ending{Next: &next}); err != nil || !res.Grants(next) {
			t.Fatalf("got the holder %q and %v", res.Holder(), err)
		}
		if _, err := s.Release(t.Context(), session.Ending{}); !errors.Is(err, session.ErrTaken) {
			t.Fatalf("a second release gave %v", err)
		}
	})
}
