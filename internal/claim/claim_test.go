package claim_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/leaselock/leaselock/internal/acquire"
	"github.com/leaselock/leaselock/internal/claim"
	"github.com/leaselock/leaselock/internal/errs"
	"github.com/leaselock/leaselock/internal/memstore"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/testing/memlease"
	"github.com/leaselock/leaselock/internal/txn"
)

func TestWhatAClaimDecides(t *testing.T) {
	gone := func(context.Context, txn.View, record.Holding) (bool, error) { return true, nil }
	for name, c := range map[string]struct {
		after   time.Duration
		holder  string
		request claim.Request
		began   bool
		want    error
	}{
		"its own is renewed":      {holder: "a"},
		"its own that has lapsed": {holder: "a", after: time.Minute, began: true},
		"Extend after the lapse": {
			holder: "a", after: time.Minute, request: claim.Request{ExtendOnly: true}, want: errs.ErrNotHeld,
		},
		"its own that is overdue": {
			holder: "a", after: 2 * time.Second, request: claim.Request{MaxHold: time.Second}, want: errs.ErrOverdue,
		},
		"another's":                {holder: "b", want: errs.ErrHeld},
		"another's that is gone":   {holder: "b", request: claim.Request{Gone: gone}, began: true},
		"another's that has ended": {holder: "b", after: time.Minute, began: true},
	} {
		synctest.Test(t, func(t *testing.T) {
			lease, lines := memlease.New(&memstore.Store{}, "pool"), &acquire.Lines{}
			advice := func(error) time.Duration { return 0 }
			if _, err := (claim.Request{Request: memlease.Request(lease, lines, "a")}).Run(t.Context(),
				advice); err != nil {
				t.Fatal(err)
			}
			time.Sleep(c.after)
			c.request.Request = memlease.Request(lease, lines, c.holder)
			if res, err := c.request.Run(t.Context(), advice); !errors.Is(err, c.want) || res.Began != c.began {
				t.Errorf("%s: got %v and began=%v, want %v and %v", name, err, res.Began, c.want, c.began)
			}
		})
	}
}
