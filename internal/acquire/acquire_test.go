package acquire_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/leaselock/leaselock/internal/acquire"
	"github.com/leaselock/leaselock/internal/memstore"
	"github.com/leaselock/leaselock/internal/testing/memlease"
	"github.com/leaselock/leaselock/internal/txn"
)

func inBubble(t *testing.T, test func(*testing.T, *acquire.Request)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		req := memlease.Request(memlease.New(&memstore.Store{}, "pool"), &acquire.Lines{}, "a")
		test(t, req)
		must(t, req.Lines.Flush(t.Context()))
	})
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func enqueue(t *testing.T, req *acquire.Request, arrival acquire.Arrival) <-chan *acquire.Tenure {
	turn := make(chan *acquire.Tenure, 1)
	req.Enqueue(t.Context(), arrival, txn.View{}, func(tenure *acquire.Tenure, err error) {
		if err != nil {
			t.Error(err)
		}
		turn <- tenure
	})
	synctest.Wait()
	return turn
}

func TestTurnsComeInTheOrderOfArrival(t *testing.T) {
	inBubble(t, func(t *testing.T, req *acquire.Request) {
		holder, _, err := req.Try(t.Context(), false)
		must(t, err)
		early, late := acquire.Arrive(), acquire.Arrive()
		second, first := enqueue(t, req, late), enqueue(t, req, early)
		must(t, holder.Exit(t.Context()))
		turn := <-first
		if len(second) > 0 {
			t.Fatal("two turns at once")
		}
		turn.PassOn(t.Context())
		<-second
		if turn.Take() {
			t.Fatal("a turn was taken after it had been passed on")
		}
	})
}

func TestOneShareIsOfferedAtATime(t *testing.T) {
	inBubble(t, func(t *testing.T, req *acquire.Request) {
		req.Limit = 8
		first, second := enqueue(t, req, acquire.Arrive()), enqueue(t, req, acquire.Arrive())
		if len(second) > 0 {
			t.Fatal("a second turn came before a worker had noticed the first")
		}
		(<-first).Notice()
		<-second
	})
}

func TestATurnIsReplacedOnlyForOtherTermsOrANewToken(t *testing.T) {
	for name, c := range map[string]struct {
		ttl            time.Duration
		used, replaced bool
	}{
		"the same terms": {15 * time.Second, false, false},
		"a longer TTL":   {time.Hour, false, true},
		"a spent token":  {15 * time.Second, true, true},
	} {
		inBubble(t, func(t *testing.T, req *acquire.Request) {
			req.TTL = c.ttl
			turn := <-enqueue(t, req, acquire.Arrive())
			turn.Take()
			turn.Used(c.used)
			tenure, err := turn.Use(t.Context(), req)
			must(t, err)
			if (tenure.Token() > turn.Token()) != c.replaced || tenure.Hold().TTL != c.ttl ||
				turn.Hold().TTL != 15*time.Second {
				t.Errorf("%s: the token went from %d to %d, with a TTL of %v",
					name, turn.Token(), tenure.Token(), tenure.Hold().TTL)
			}
			must(t, tenure.Exit(t.Context()))
		})
	}
}
