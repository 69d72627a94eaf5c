package claim

import (
	"context"

	"github.com/leaselock/leaselock/internal/acquire"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/txn"
	"github.com/leaselock/leaselock/internal/waitlist"
)

// Unclaim ends the Claim of req's Identity.
func Unclaim(ctx context.Context, req *acquire.Request) error {
	if waitlist.VisitIn(ctx).Unclaiming(ctx, req.ID(), req.Identity) {
		return nil
	}
	req.EndBatch(ctx)
	v, err := end(ctx, req)
	if err != nil {
		return err
	}
	return tidy(ctx, req, v)
}

func end(ctx context.Context, req *acquire.Request) (txn.View, error) {
	lease, holder := req.Lease, req.Identity
	var (
		start   = lease.Store.Now().Stamp
		tried   txn.View
		aimedAt record.Holding
	)
	res, err := lease.Run(ctx, txn.Brief(), lease.Recall(), func(v txn.View, facts txn.Facts) (*record.Write, error) {
		own, mine := v.Find(record.Hold{Kind: record.Claim, Holder: holder})
		_, same := v.Still(tried.Record, aimedAt)
		switch {
		case v.Free(), !mine && v.Shared():
			return nil, nil
		case facts.Unsure && !same && (tried.Source != txn.Remembered || !mine || !own.Acquired.Before(start)):
			return nil, nil // The reply was lost, and this hold began since. It is not ours to end.
		case !mine:
			return nil, req.Refuse(v.Key, v.Holdings[0].Blocking(v.UntilExpired(v.Holdings[0])))
		case !same:
			tried, aimedAt = v, own
		}
		return v.Release(own, record.Claim, v.Now), nil
	})
	return res.View, err
}

// ForceRelease ends each of these holdings of the Lease as it was seen, if that is still there.
func ForceRelease(ctx context.Context, req *acquire.Request, seen record.Record, holdings []record.Holding) error {
	v := txn.View{Reading: record.Reading{Record: seen}, Source: txn.Remembered}
	for _, h := range holdings {
		res, err := req.Lease.Run(ctx, txn.Brief(), v.Hint(), func(v txn.View, _ txn.Facts) (*record.Write, error) {
			if now, still := v.Still(seen, h); still && (!v.IsName() || !v.NameUnlocked()) {
				return v.Evict(now, v.Now), nil
			}
			return nil, nil
		})
		if err != nil {
			return err
		}
		v = res.View
		if v.Source == txn.Written || res.Unsure {
			req.Observer.Forced(v.Record, req.Identity, h)
		}
	}
	return tidy(ctx, req, v)
}

// tidy finishes a release, given the View that it ended on.
func tidy(ctx context.Context, req *acquire.Request, v txn.View) error {
	v = req.Lease.Settle(ctx, v)
	if !req.DeleteOnRelease {
		return nil
	}
	return req.Lease.DeleteIfUnused(ctx, v)
}
